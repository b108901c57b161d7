"""The validate stage: score the candidates and their rivals on the same fresh cases."""

import logging
import time
from pathlib import Path
from typing import Any

from pydantic import Field

from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.policy.header import Header, acting_digest, read_header
from rlpipe.stages import fit
from rlpipe.stages.base import ArtifactResult, PolicyRef, Run
from rlpipe.stages.contest import Contest, Purpose
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import decode, encode
from rlpipe.store.registry_records import Ledger, Version
from rlpipe.store.store import Workspace
from rlpipe.validation.estimators import methods
from rlpipe.validation.evidence import BASELINE, PID, Evidence
from rlpipe.validation.gate import health, notices
from rlpipe.validation.gate.baseline import Baseline
from rlpipe.validation.gate.logged import set_beside
from rlpipe.validation.limits import limits_of
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.pid import loops_of
from rlpipe.validation.rounds import Contender, run_rounds, samples_in
from rlpipe.validation.summary import Summary, summary_of

logger = logging.getLogger(__name__)

_EVIDENCE = "evidence.json"
_PRECEDENCE = ("pretrained", PID, "rehearsed", "finetuned")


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
    contest = Contest(run, dataset, candidates, purpose)
    return validate_against(contest, contest.rival(run.registry.read()))


def find(
    run: Run, dataset: Artifact, candidates: dict[str, PolicyRef], purpose: Purpose = "gate"
) -> ValidationResult | None:
    if methods.needs_simulator(run.settings) and not run.store.find(fit.recipe(run, dataset)):
        return None
    started, contest = time.monotonic(), Contest(run, dataset, candidates, purpose)
    rival = contest.rival(run.registry.read())
    artifact = run.store.find(contest.recipe(rival))
    return None if artifact is None else _result(contest, rival, artifact, True, started)


def validate_against(contest: Contest, rival: Version | None) -> ValidationResult:
    started, run = time.monotonic(), contest.run

    def make(workspace: Workspace) -> dict[str, Any]:
        rivals = contest.rivals(rival)
        names = sorted(contest.candidates, key=_PRECEDENCE.index)
        candidates: dict[str, Contender] = {name: contest.candidates[name].path for name in names}
        for name, each in contest.candidates.items():
            if each.own:
                candidates[name] = each.own.controller(Dataset(contest.dataset.path).spaces)
            elif problem := contest.misfit(each.path, f"the {name} policy"):
                raise InputError(f"The {name} policy does not fit this pipeline: {problem}.")
        _join_twins(candidates, rivals)
        if rival is not None and rival.holdout < run.settings.holdout:
            logger.warning(
                "The champion was trained with less held out, so it may have seen the episodes on "
                "which it is scored."
            )
        confirm = contest.confirms(against_champion=rival is not None)
        evidence = run_rounds(
            contest.evaluator(),
            candidates,
            rivals,
            run.progress,
            confirm=confirm,
            test=contest.purpose == "gate",
        )
        evidence.baseline = contest.baseline.kind if contest.baseline else None
        ingested = contest.dataset.manifest.summary
        if contest.beside_log:
            set_beside(evidence, Dataset(contest.dataset.path), ingested, limits_of(run.settings))
        if evidence.plant and evidence.plant.period is None:
            evidence.plant.period = ingested.get("period")
        if PID in evidence.test:
            evidence.loops = loops_of(read_header(contest.candidates[PID].path, Header))
        if str(ingested.get("action")).startswith("continuous"):
            origin = contest.candidates[evidence.candidate].origin
            evidence.stalled = health.stalled_in(run.store, origin)
        (workspace.out / _EVIDENCE).write_bytes(encode(evidence, indent=None))
        return summary_of(evidence).model_dump()

    artifact, reused = run.store.build(contest.recipe(rival), make)
    return _result(contest, rival, artifact, reused, started)


def _join_twins(*groups: dict[str, Any]) -> None:
    """Give checkpoints that act alike the path of the first, so that they are scored once."""
    first: dict[str, Path] = {}
    for contenders in groups:
        for name, contender in contenders.items():
            if isinstance(contender, Path) and contender.suffix != ".onnx":
                contenders[name] = first.setdefault(acting_digest(contender), contender)


def check(run: Run, dataset: Artifact) -> None:
    """Raise now what validation would raise after hours of training, and say what cannot apply."""
    settings, ledger, contest = run.settings, run.registry.read(), Contest(run, dataset, {})
    if champion := ledger.reigning:
        contest.checkpoint_of(champion)
    run.kind.check(dataset.path)
    notices.warn_of_idle_settings(settings)
    notices.warn_of_unchecked_limits(settings, dataset.path)
    if not _has_verdict_on(contest, ledger):
        if methods.own_code(settings):
            methods.estimator_class(settings)
        _check_baseline(contest)


def _has_verdict_on(contest: Contest, ledger: Ledger) -> bool:
    """Whether the last verdict had this log and baseline. Then the run may import nothing slow."""
    verdicts = ledger.verdicts()
    if not verdicts or not (last := contest.run.store.get(verdicts[0][1].validation)):
        return False
    baseline = contest.baseline and contest.baseline.identity
    same_log = last.manifest.parents["dataset"] == contest.dataset.reference
    return same_log and last.manifest.settings.get(BASELINE) == baseline


def _check_baseline(contest: Contest) -> None:
    run, dataset = contest.run, contest.dataset
    for contender in contest.rivals(None).values():
        if isinstance(contender, OwnController) and len((log := Dataset(dataset.path)).table):
            contender.try_on(log.table[0, log.layout.observation])
    if contest.beside_log and not run.settings.real_system and (limit := run.kind.episode_limit()):
        notices.warn_of_incomparable_log(Dataset(dataset.path), limit)


def settings(run: Run) -> dict[str, Any]:
    """The digests of the user's baseline and estimator, by which an edit to either is noticed."""
    baseline = Baseline.of(run.settings)
    named = {BASELINE: baseline.identity} if baseline and baseline.kind != "log" else {}
    return named | methods.own_code(run.settings)


def simulator_episodes(run: Run, candidates: int) -> int:
    """How many episodes validation runs at most, for so many candidates."""
    settings = run.settings
    if settings.env is None:
        return 0
    baseline, champion = Baseline.of(settings), run.registry.read().champion is not None
    rivals = champion + (baseline is not None and baseline.kind != "log")
    confirm = champion or (baseline is not None and settings.gate.must_beat_baseline is not False)
    validation = settings.validation
    return validation.episodes * samples_in(candidates, rivals, len(validation.scenarios), confirm)


def _result(
    contest: Contest, rival: Version | None, artifact: Artifact, reused: bool, started: float
) -> ValidationResult:
    file = artifact.path / _EVIDENCE
    evidence = decode(Evidence, file.read_bytes(), str(file))
    result = ValidationResult.of(
        artifact,
        reused=reused,
        seconds=time.monotonic() - started,
        champion_version=None if rival is None else rival.number,
        policy=str(contest.candidates[evidence.candidate].path),
        dataset=contest.dataset,
        candidates=dict(contest.candidates),
        measured=evidence,
    )
    if result.pid:
        result.pid.policy = str(contest.candidates[PID].path)
    logged = contest.dataset.manifest.summary.get("reference_scores")
    if reference := contest.run.kind.reference_returns(logged):
        result.normalise(*reference)
    return result
