"""Which method scores a pipeline's policies, and what decides an estimator's scores."""

import pkgutil
from inspect import isabstract
from typing import Any

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.plugins import import_named, source_digest, target_of
from rlpipe.store.artifact import Artifact
from rlpipe.validation.evidence import Method
from rlpipe.validation.rounds import Evaluator

ROLLOUT, SIMULATOR, FQE = "rollout", "simulator", "fqe"
REVISION = 4
"""Of stored estimates. Verdicts on record outlast it."""
ENTRY_POINTS, _KEY = "rlpipe.estimators", "validation.estimator"
_BUILT_IN = {
    FQE: "rlpipe.validation.estimators.fqe_estimator:Estimates",
    "dynamics": "rlpipe.validation.estimators.dynamics:ModelEstimator",
    SIMULATOR: "rlpipe.validation.estimators.judge:stored_judge",
}


def method_of(settings: PipelineSettings) -> Method:
    if settings.env is not None:
        return ROLLOUT
    return settings.validation.estimator or (SIMULATOR if settings.learns_simulator else FQE)


def needs_simulator(settings: PipelineSettings) -> bool:
    return settings.learns_simulator and method_of(settings) not in (ROLLOUT, FQE)


def protocol(
    settings: PipelineSettings, dataset: Artifact, simulator: Artifact | None
) -> dict[str, Any]:
    """Everything but the policies that decides an estimator's scores."""
    assert isinstance(settings, EpisodicPipeline)
    validation, method = settings.validation, method_of(settings)
    terms = {"dataset": dataset.content, "gamma": settings.gamma, "holdout": validation.holdout}
    terms |= settings.model_dump(mode="json", include={"history", "limits"})
    terms["last_third"] = settings.learns_simulator
    if method == FQE:
        return terms | {"fqe": validation.fqe.as_json()}
    if method == "dynamics":
        return terms | {"dynamics": validation.dynamics.as_json()}
    terms |= {"estimator": method, "simulator": simulator and simulator.content}
    return terms | own_code(settings)


def own_code(settings: PipelineSettings) -> dict[str, Any]:
    """What tells an estimator of the user's from an earlier form of it. Empty for any other."""
    if settings.env is not None or (method := method_of(settings)) in _BUILT_IN:
        return {}
    target = _target(method)
    return {"code": [target, source_digest(target, _KEY, settings)]}


def check(settings: PipelineSettings) -> None:
    """Raise if the estimator cannot be had. None of rlpipe's own is imported for this."""
    if settings.env is not None:
        return
    if method_of(settings) == SIMULATOR and not settings.learns_simulator:
        raise InputError(f"`{_KEY}: simulator` needs `simulator: {{}}` in the pipeline file.")
    own_code(settings)


def estimator_class(settings: PipelineSettings) -> Any:
    if (method := method_of(settings)) in _BUILT_IN:
        return pkgutil.resolve_name(_BUILT_IN[method])
    from rlpipe.validation.estimators.base import Estimator

    found = import_named(_target(method), _KEY, settings)
    if not (isinstance(found, type) and issubclass(found, Estimator)) or isabstract(found):
        raise InputError(
            f"{_KEY}: {method} should be a subclass of rlpipe.extend.Estimator that has `score`."
        )
    return found


def estimator(
    settings: PipelineSettings, dataset: Artifact, simulator: Artifact | None, source: str
) -> Evaluator:
    kind, folder = estimator_class(settings), simulator and simulator.path
    made: Evaluator = kind(settings, Dataset(dataset.path), folder, source)
    made.method = method_of(settings)
    return made


def _target(name: str) -> str:
    if name == ROLLOUT or (target := target_of(name, ENTRY_POINTS)) is None:
        raise InputError(
            f"{_KEY}: there is no estimator {name!r}. Choose one of {', '.join(_BUILT_IN)}, or "
            f"give `module:Class`, or the name of an entry point in the group {ENTRY_POINTS}."
        )
    return target
