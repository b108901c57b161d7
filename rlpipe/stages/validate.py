"""The validate stage: score the candidates and their rivals on the same fresh cases."""

import logging
import time
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.stages import fit
from rlpipe.stages.base import ArtifactResult, PolicyRef, Run
from rlpipe.stages.contest import Purpose, Trial
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import decode, encode
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Ledger, Version
from rlpipe.store.store import Workspace
from rlpipe.validation.estimators import methods
from rlpipe.validation.evidence import BASELINE, CHAMPION, Evidence
from rlpipe.validation.gate import health, notices
from rlpipe.validation.gate.baseline import Baseline
from rlpipe.validation.gate.logged import log_baseline
from rlpipe.validation.limits import limits_of
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.reference import normalise
from rlpipe.validation.rounds import hold_trial, samples_in
from rlpipe.validation.summary import Summary, summary_of

logger = logging.getLogger(__name__)

_EVIDENCE, _REWARDS = "evidence.json", "rewards.npz"
_PRECEDENCE = ("pretrained", "rehearsed", "finetuned")


class ValidationResult(ArtifactResult, Summary):
    champion_version: int | None
    policy: str
    """The candidate's checkpoint, a path for `load_policy`."""
    dataset: Artifact = Field(exclude=True, repr=False)
    candidates: dict[str, PolicyRef] = Field(exclude=True, repr=False)
    measured: Evidence = Field(exclude=True, repr=False)

    def evidence(self) -> Evidence:
        return self.measured


def validate(
    run: Run, dataset: Artifact, candidates: dict[str, PolicyRef], *, purpose: Purpose = "gate"
) -> ValidationResult:
    _check_settings(run.settings)
    trial = Trial(run, dataset, candidates, purpose)
    return validate_against(trial, trial.rival(_ledger(run)))


def find(run: Run, dataset: Artifact, candidates: dict[str, PolicyRef]) -> ValidationResult | None:
    _check_settings(run.settings)
    if methods.needs_simulator(run.settings) and not run.store.find(fit.recipe(run, dataset)):
        return None
    started, trial = time.monotonic(), Trial(run, dataset, candidates)
    rival = trial.rival(_ledger(run))
    artifact = run.store.find(trial.recipe(rival))
    return None if artifact is None else _result(trial, rival, artifact, True, started)


def validate_against(trial: Trial, rival: Version | None) -> ValidationResult:
    started, run = time.monotonic(), trial.run

    def make(workspace: Workspace) -> dict[str, Any]:
        rivals = trial.rivals(rival)
        # Equal weights under two names get one path, and so are played once.
        paths = {policy.content: policy.path for policy in trial.candidates.values()}
        if rival is not None and rival.weights in paths:
            rivals[CHAMPION] = paths[rival.weights]
        names = sorted(trial.candidates, key=_PRECEDENCE.index)
        candidates = {name: paths[trial.candidates[name].content] for name in names}
        for name, path in candidates.items():
            if problem := trial.misfit(path, f"the {name} policy"):
                raise InputError(f"The {name} policy does not fit this pipeline: {problem}.")
        if rival is not None and rival.holdout < run.settings.holdout:
            logger.warning(
                "The champion was trained with less held out, so it may have seen the episodes on "
                "which it is scored."
            )
        confirm = trial.confirms(against_champion=rival is not None)
        evidence = hold_trial(trial.evaluator(), candidates, rivals, run.progress, confirm=confirm)
        if evidence.plant and evidence.plant.period is None:
            evidence.plant.period = trial.dataset.manifest.summary.get("period")
        if str(trial.dataset.manifest.summary.get("action")).startswith("continuous"):
            origin = trial.candidates[evidence.candidate].origin
            evidence.stalled = health.stalled_in(run.store, origin)
        (workspace.out / _EVIDENCE).write_bytes(encode(evidence, indent=None))
        _save_rewards(evidence, workspace.out / _REWARDS)
        return summary_of(evidence).model_dump()

    artifact, reused = run.store.build(trial.recipe(rival), make)
    return _result(trial, rival, artifact, reused, started)


def check(run: Run, dataset: Artifact) -> None:
    """Raise now what validation would raise after hours of training, and say what cannot apply."""
    settings, ledger, trial = run.settings, _ledger(run), Trial(run, dataset, {})
    _check_settings(settings)
    if champion := ledger.reigning:
        trial.checkpoint_of(champion)
    run.kind.check(dataset.path)
    warn_of_idle_settings(settings)
    if limits_of(settings):
        for notice in notices.unchecked_limits(settings, Dataset(dataset.path)):
            logger.warning("%s", notice)
    if not _has_verdict_on(trial, ledger):
        if methods.own_code(settings):
            methods.estimator_class(settings)
        _check_baseline(trial)


def _has_verdict_on(trial: Trial, ledger: Ledger) -> bool:
    """Whether the last verdict had this log and baseline. Then the run may import nothing slow."""
    verdicts = ledger.verdicts()
    if not verdicts or not (last := trial.run.store.get(verdicts[0][1].validation)):
        return False
    baseline = trial.scored_baseline and trial.scored_baseline.identity
    same_log = last.manifest.parents["dataset"] == trial.dataset.reference
    return same_log and last.manifest.settings.get(BASELINE) == baseline


def _check_baseline(trial: Trial) -> None:
    run, dataset = trial.run, trial.dataset
    for player in trial.rivals(None).values():
        if isinstance(player, OwnController) and len((log := Dataset(dataset.path)).table):
            player.start()(log.table[0, log.layout.observation])
    unplayed = trial.baseline and not trial.scored_baseline
    if unplayed and not run.settings.real_system and (limit := run.kind.episode_limit()):
        for notice in notices.incomparable_log(Dataset(dataset.path), limit):
            logger.warning("%s", notice)


def settings(run: Run) -> dict[str, Any]:
    """The digests of the user's baseline and estimator, by which an edit to either is noticed."""
    baseline = Baseline.of(run.settings)
    named = {BASELINE: baseline.identity} if baseline and baseline.kind != "log" else {}
    return named | methods.own_code(run.settings)


def warn_of_idle_settings(settings: PipelineSettings) -> None:
    for notice in notices.idle_settings(settings):
        logger.warning("%s", notice)


def simulator_episodes(run: Run, candidates: int) -> int:
    """How many episodes validation plays at most, for so many candidates."""
    settings = run.settings
    if settings.env is None:
        return 0
    baseline, champion = Baseline.of(settings), _ledger(run).champion is not None
    rivals = champion + (baseline is not None and baseline.kind != "log")
    confirm = champion or (baseline is not None and settings.gate.must_beat_baseline is not False)
    validation = settings.validation
    return validation.episodes * samples_in(candidates, rivals, len(validation.scenarios), confirm)


def _ledger(run: Run) -> Ledger:
    return Registry(run.store, run.settings.name).read()


def _check_settings(settings: PipelineSettings) -> None:
    methods.check(settings)
    for key in settings.gate.info:
        if key not in settings.validation.info:
            raise InputError(
                f"gate.info.{key} limits a value that is not measured. Add `{key}: last` or "
                f"`{key}: sum` to validation.info."
            )


def _save_rewards(evidence: Evidence, file: Path) -> None:
    """A column for each episode, filled up with zeros."""
    tables: dict[str, Any] = {
        f"{test} {name}": np.array([*zip_longest(*sample.rewards, fillvalue=0)], np.float32)
        for test, scores in evidence.tests
        for name, sample in scores.items()
    }
    np.savez_compressed(file, **tables)


def _load_rewards(evidence: Evidence, file: Path) -> None:
    with np.load(file) as tables:
        for test, scores in evidence.tests:
            for name, sample in scores.items():
                sample.rewards = tables[f"{test} {name}"].T.tolist()


def _result(
    trial: Trial, rival: Version | None, artifact: Artifact, reused: bool, started: float
) -> ValidationResult:
    file, logged = artifact.path / _EVIDENCE, trial.dataset.manifest.summary
    evidence = decode(Evidence, file.read_bytes(), str(file))
    evidence.baseline = trial.baseline.kind if trial.baseline else None
    result = ValidationResult(
        path=str(artifact.path),
        reused=reused,
        seconds=time.monotonic() - started,
        artifact=artifact,
        champion_version=None if rival is None else rival.number,
        policy=str(trial.candidates[evidence.candidate].path),
        dataset=trial.dataset,
        candidates=dict(trial.candidates),
        measured=evidence,
        **artifact.manifest.summary,
    )
    if trial.baseline and not trial.scored_baseline:
        played, limits = evidence.test[evidence.candidate], limits_of(trial.run.settings)
        evidence.log = log_baseline(Dataset(trial.dataset.path), logged, played, limits)
        if evidence.log.steps:
            _load_rewards(evidence, artifact.path / _REWARDS)
        result.add_log(evidence)
    if reference := trial.run.kind.reference_returns(logged.get("reference_scores")):
        for score in result.scores.values():
            score.normalized = normalise(score, reference)
    return result
