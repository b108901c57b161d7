"""Which method scores a pipeline's policies, and what decides an estimator's scores."""

import importlib
from typing import Any, cast

from rlpipe.config.control import ControlPipeline, EpisodicPipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.store.artifact import Artifact
from rlpipe.validation.evidence import Method
from rlpipe.validation.trial import Evaluator

ROLLOUT, SIMULATOR, FQE = "rollout", "simulator", "fqe"
REVISION = 1
"""Of stored estimates. Verdicts on record outlast it."""
_BUILT_IN = {
    FQE: "rlpipe.validation.estimates:Estimates",
    SIMULATOR: "rlpipe.validation.judge:Judge",
}


def method_of(settings: PipelineSettings) -> Method:
    if settings.env is not None:
        return ROLLOUT
    return settings.validation.estimator or (SIMULATOR if has_simulator(settings) else FQE)


def has_simulator(settings: PipelineSettings) -> bool:
    return isinstance(settings, ControlPipeline) and settings.simulator is not None


def needs_simulator(settings: PipelineSettings) -> bool:
    return has_simulator(settings) and method_of(settings) not in (ROLLOUT, FQE)


def protocol(
    settings: PipelineSettings, dataset: Artifact, simulator: Artifact | None
) -> dict[str, Any]:
    """Everything but the policies that decides an estimator's scores."""
    assert isinstance(settings, EpisodicPipeline)
    validation, method = settings.validation, method_of(settings)
    terms = {"dataset": dataset.content, "gamma": settings.gamma, "holdout": validation.holdout}
    terms |= settings.model_dump(mode="json", include={"history"})
    if method == FQE:
        return terms | {"fqe": validation.fqe.as_json()}
    return terms | {"estimator": method, "simulator": simulator and simulator.content}


def estimator(
    settings: PipelineSettings, dataset: Artifact, simulator: Artifact | None, source: str
) -> Evaluator:
    method = method_of(settings)
    module, _, name = _BUILT_IN[method].partition(":")
    kind = getattr(importlib.import_module(module), name)
    made = kind(settings, Dataset(dataset.path), simulator and simulator.path, source)
    made.method = method
    return cast(Evaluator, made)
