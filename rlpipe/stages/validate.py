"""The validate stage: score the candidates and the champion on the same fresh cases."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import InputError
from rlpipe.policy.header import Label, read_header
from rlpipe.stages.base import ArtifactResult, PolicyRef, Run
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.documents import decode, digest_of, encode
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Ledger, Version
from rlpipe.store.store import Workspace
from rlpipe.validation.evidence import CHAMPION, Evidence
from rlpipe.validation.reference import normalise
from rlpipe.validation.summary import Summary, summary_of
from rlpipe.validation.trial import hold_trial

logger = logging.getLogger(__name__)

_EVIDENCE = "evidence.json"
_PRECEDENCE = ("pretrained", "finetuned")
Purpose = Literal["gate", "sweep"]
"""A sweep ranks its members with no champion, on cases that the gate never uses."""


class ValidationResult(ArtifactResult, Summary):
    champion_version: int | None
    dataset: Artifact = Field(exclude=True, repr=False)
    candidates: dict[str, PolicyRef] = Field(exclude=True, repr=False)

    def evidence(self) -> Evidence:
        file = self.artifact.path / _EVIDENCE
        return decode(Evidence, file.read_bytes(), str(file))


@dataclass(frozen=True)
class Trial:
    """Some candidates, and the terms on which a pipeline measures and judges them."""

    run: Run
    dataset: Artifact
    candidates: Mapping[str, PolicyRef]
    purpose: Purpose = "gate"

    @property
    def contents(self) -> dict[str, str]:
        return {name: policy.content for name, policy in self.candidates.items()}

    @property
    def protocol(self) -> dict[str, Any]:
        return self.run.kind.protocol(self.dataset)

    @property
    def floors(self) -> dict[str, float]:
        scenarios = self.run.settings.validation.scenarios.items()
        return {name: each.min_return for name, each in scenarios if each.min_return is not None}

    @property
    def identity(self) -> str:
        return digest_of([self.contents, self.protocol])[:20]

    @property
    def terms(self) -> str:
        # Without defaults, so that a new setting in a later release reopens no verdict.
        gate = self.run.settings.gate.model_dump(
            mode="json", exclude_defaults=True, exclude={"promote_on_estimate"}
        )
        return digest_of([gate, self.floors, self.protocol])[:20]

    def rival(self, ledger: Ledger) -> Version | None:
        """The champion, or the one of the time if these candidates have had their verdict."""
        if self.purpose != "gate":
            return None
        number, identity, terms = ledger.champion, self.identity, self.terms
        for entry, verdict in ledger.verdicts():
            reigns = entry.event == "promoted" and entry.champion == ledger.champion
            binds = verdict.terms == terms and ledger.stands(entry)
            if verdict.trial == identity and (reigns or binds):
                number = verdict.against
                break
        return None if number is None else ledger.version(number)

    def recipe(self, rival: Version | None) -> Recipe:
        origins = {name: each.origin for name, each in self.candidates.items() if each.origin}
        return Recipe(
            "validate",
            self.protocol | {"info": self.run.settings.validation.info, "purpose": self.purpose},
            self.contents | ({CHAMPION: rival.weights} if rival else {}),
            {"dataset": self.dataset.reference, **origins},
        )


def validate(
    run: Run, dataset: Artifact, candidates: dict[str, PolicyRef], *, purpose: Purpose = "gate"
) -> ValidationResult:
    _check_limits(run.settings)
    trial = Trial(run, dataset, candidates, purpose)
    return validate_against(trial, trial.rival(_registry(run).read()))


def find(run: Run, dataset: Artifact, candidates: dict[str, PolicyRef]) -> ValidationResult | None:
    _check_limits(run.settings)
    started, trial = time.monotonic(), Trial(run, dataset, candidates)
    rival = trial.rival(_registry(run).read())
    artifact = run.store.find(trial.recipe(rival))
    return None if artifact is None else _result(trial, rival, artifact, True, started)


def validate_against(trial: Trial, rival: Version | None) -> ValidationResult:
    started, run = time.monotonic(), trial.run

    def make(workspace: Workspace) -> dict[str, Any]:
        champion = None if rival is None else _same_task(run, trial.dataset, rival)
        # Equal weights under two names get one path, and so are played once.
        paths = {policy.content: policy.path for policy in trial.candidates.values()}
        if rival is not None and champion is not None:
            paths[rival.weights] = champion
        names = sorted(trial.candidates, key=_PRECEDENCE.index)
        candidates = {name: paths[trial.candidates[name].content] for name in names}
        for name, path in candidates.items():
            if problem := _misfit(run, path, f"the {name} policy", trial.dataset):
                raise InputError(f"The {name} policy does not fit this pipeline: {problem}.")
        _warn_of_blind_spots(run.settings, rival)
        source = digest_of([trial.purpose, sorted(set(trial.contents.values()))])
        evaluator = run.kind.evaluator(trial.dataset.path, source)
        evidence = hold_trial(
            evaluator, candidates, {CHAMPION: champion} if champion else {}, run.progress
        )
        (workspace.out / _EVIDENCE).write_bytes(encode(evidence, indent=None))
        return summary_of(evidence).model_dump()

    artifact, reused = run.store.build(trial.recipe(rival), make)
    return _result(trial, rival, artifact, reused, started)


def check(run: Run, dataset: Artifact) -> None:
    """Raise now what validation would raise after hours of training."""
    settings, ledger = run.settings, _registry(run).read()
    _check_limits(settings)
    if champion := ledger.reigning:
        _same_task(run, dataset, champion)
    run.kind.check(dataset.path)


def simulator_episodes(run: Run, candidates: int) -> int:
    """How many episodes validation plays at most, for so many candidates."""
    if run.settings.env is None:
        return 0
    validation, rivals = run.settings.validation, int(_registry(run).read().champion is not None)
    samples = (candidates if candidates > 1 else 0) + candidates + rivals
    return validation.episodes * (samples + (len(validation.scenarios) + rivals) * (1 + rivals))


def _registry(run: Run) -> Registry:
    return Registry(run.store, run.settings.name)


def _check_limits(settings: PipelineSettings) -> None:
    for key in settings.gate.info:
        if key not in settings.validation.info:
            raise InputError(
                f"gate.info.{key} limits a value that is not measured. Add `{key}: last` or "
                f"`{key}: sum` to validation.info."
            )


def _warn_of_blind_spots(settings: PipelineSettings, rival: Version | None) -> None:
    if settings.env is None and (settings.validation.scenarios or settings.validation.info):
        logger.warning("Without `env`, validation.scenarios and validation.info are not measured.")
    if rival is not None and rival.holdout < settings.holdout:
        logger.warning(
            "The champion was trained with less held out, so it may have seen the episodes on "
            "which it is scored."
        )


def _misfit(run: Run, policy: Path, label: str, dataset: Artifact) -> str | None:
    if (kind := read_header(policy, Label).kind) != run.settings.kind:
        return f"{label} is of `kind: {kind}`, and this pipeline of `kind: {run.settings.kind}`"
    return run.kind.misfit(policy, label, dataset.path)


def _same_task(run: Run, dataset: Artifact, champion: Version) -> Path:
    """The champion's checkpoint, if it does this pipeline's task."""
    policy, task = _registry(run).policy(champion), run.kind.task()
    problem = _misfit(run, policy, "the champion", dataset)
    if task and champion.task and task != champion.task:
        problem = f"it was validated on {champion.task}, and this pipeline runs {task}"
    if problem:
        raise InputError(
            f"The champion of {run.settings.name!r} (version {champion.number}) is from another "
            f"task: {problem}. Give this pipeline a `name` of its own."
        )
    return policy


def _result(
    trial: Trial, rival: Version | None, artifact: Artifact, reused: bool, started: float
) -> ValidationResult:
    result = ValidationResult(
        path=str(artifact.path),
        reused=reused,
        seconds=time.monotonic() - started,
        artifact=artifact,
        champion_version=None if rival is None else rival.number,
        dataset=trial.dataset,
        candidates=dict(trial.candidates),
        **artifact.manifest.summary,
    )
    logged = trial.dataset.manifest.summary.get("reference_scores")
    if reference := trial.run.kind.reference_returns(logged):
        for score in result.scores.values():
            score.normalized = normalise(score, reference)
    return result
