"""Planning, starting and stopping a probe or a trial, which the service then carries out."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.operations.single import as_judged, ingest_alone
from rlpipe.plant.description import Description
from rlpipe.seeds import derive_seed
from rlpipe.serving.experiments.measurement import TrialPlan, TrialProgress, measured, times
from rlpipe.serving.experiments.planning import Beliefs, Planner
from rlpipe.serving.experiments.probe import ProbePlan, ProbeProgress, said_of
from rlpipe.serving.experiments.running import Files, Plan
from rlpipe.serving.guards.hand_backs import HandBacks
from rlpipe.serving.step_log import log_folder
from rlpipe.stages.base import Run
from rlpipe.stages.fit import fit
from rlpipe.stages.validate import ValidationResult
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import DamagedError, Document
from rlpipe.store.gc import Pins
from rlpipe.store.registry_records import Experiment, ExperimentKind, Ledger, Verdict
from rlpipe.text import count, duration
from rlpipe.validation.evidence import BASELINE, CHAMPION
from rlpipe.validation.gate.verdict import settled_by_trial


def plan_probe(run: Run) -> ProbePlan:
    """That of the running probe, or else the one that `start_probe` would start."""
    if (running := (ledger := run.registry.read()).running) and running.kind == "probe":
        return Files(run.registry, running.number).plan(ProbePlan)
    _settings(run)
    dataset, beliefs = ingest_alone(run).artifact, Beliefs()
    if run.settings.learns_simulator:
        beliefs = _beliefs(run.step("fit", fit, dataset).artifact.path, dataset)
    seed = derive_seed(run.settings.seed, "probe", len(ledger.experiments))
    return _planner(run, dataset, beliefs).probe(seed)


def _beliefs(simulator: Path, dataset: Artifact) -> Beliefs:
    from rlpipe.plant.diagnostics import in_spreads, step_responses
    from rlpipe.plant.stored import Fitted

    fitted = Fitted.load(simulator, Dataset(dataset.path))
    judge, described = fitted.for_judging, fitted.description
    beliefs = Beliefs(described.horizon)
    for response in step_responses(judge, described.horizon):
        changes, name = in_spreads(judge, response), response.name
        doubt = float(changes.std(0).norm() / changes.mean(0).norm().clamp_min(1e-12))
        doubt = doubt if doubt < 1 and described.judge.is_excited(response.entry) else 1
        if doubt >= beliefs.doubts.get(name, 0):  # A choice has a response for each value.
            peaks = response.changes.abs().amax(1).median(0).values.nan_to_num()
            beliefs.doubts[name], beliefs.gains[name] = doubt, peaks.numpy() / response.size
    return beliefs


def start_probe(run: Run) -> tuple[Experiment, ProbePlan]:
    with _starting(run) as ledger:
        if log_folder(_settings(run)) is None:
            raise InputError(
                "A probe is of use only by its log, so `service.log` must be a folder."
            )
        plan, number = plan_probe(run), len(ledger.experiments) + 1
        reason = (
            f"Probe {number} has started: test steps on {', '.join(plan.actions)} for "
            f"{duration(plan.steps, plan.period)}."
        )
        record = Experiment(number=number, kind="probe", against=ledger.champion, reason=reason)
        return _start(run, record, plan, plan.dataset), plan


def start_trial(run: Run, candidate: str | None) -> tuple[Experiment, TrialPlan]:
    """Of the candidate that waits, or of the one that is named."""
    with _starting(run) as ledger:
        return _start_trial(run, ledger, _entrant(ledger, candidate))


def _start_trial(run: Run, ledger: Ledger, verdict: Verdict) -> tuple[Experiment, TrialPlan]:
    registry, validation = run.registry, as_judged(run, verdict)
    policy = validation.candidates[validation.candidate]
    if policy.content != verdict.weights:
        raise InputError("Under these settings the candidate is another. Run `rlpipe promote`.")
    plan = _planner(run, validation.dataset, Beliefs(_horizon(run, validation))).trial(
        derive_seed(run.settings.seed, "trial", len(ledger.experiments))
    )
    _add_promise(run, plan, validation, CHAMPION if ledger.champion else BASELINE)
    earlier = ledger.trial_of(verdict.weights)
    files = Files(registry, number := earlier.number if earlier else len(ledger.experiments) + 1)
    if earlier:
        plan = _resumed(earlier, files, plan)
    run.store.write(files.policy_key, onnx := run.kind.onnx(policy.path))
    plan.onnx = sha256(onnx).hexdigest()
    record = Experiment(
        number=number,
        kind="trial",
        against=ledger.champion,
        weights=verdict.weights,
        starts=earlier.starts + 1 if earlier else 1,
        reason="",
    )
    record.reason = (
        f"Trial {number} {'goes on' if earlier else 'has started'}: candidate "
        f"{verdict.candidate_id} against {record.rival}, in blocks of "
        f"{duration(plan.block, plan.period)} whose first {duration(plan.washout, plan.period)} "
        f"do not count, for at most {duration(plan.steps, plan.period)} in all."
    )
    return _start(run, record, plan, validation.artifact.reference), plan


def _entrant(ledger: Ledger, candidate: str | None) -> Verdict:
    """One that was refused must be named, and may have failed only where a trial knows better."""
    if not (candidate or ledger.waiting()):
        refused = [v for entry, v in ledger.verdicts() if entry.event == "refused"][:1]
        raise InputError(
            "No candidate waits for approval. `rlpipe run` makes one."
            + "".join(f" The last was refused: `--candidate {v.candidate_id}`." for v in refused)
        )
    verdict = ledger.verdict_on(candidate) if candidate else ledger.waiting()[0][1]
    if ledger.reigning and ledger.reigning.weights == verdict.weights:
        raise InputError(f"Candidate {verdict.candidate_id} is the champion already.")
    for check in verdict.checks:
        if not (check.passed or settled_by_trial(check)):
            raise InputError(f"Candidate {verdict.candidate_id} gets no trial, as {check.finding}.")
    return verdict


def _horizon(run: Run, validation: ValidationResult) -> int | None:
    reference = validation.artifact.manifest.parents.get("simulator")
    simulator = run.store.get(reference) if reference else None
    return Description.load(simulator.path).horizon if simulator else None


def _add_promise(run: Run, plan: TrialPlan, validation: ValidationResult, rival: str) -> None:
    if rival in validation.scores and (size := abs(validation.scores[rival].mean)):
        plan.least = run.settings.gate.min_improvement / size
        if validation.trusted:
            plan.promised = times(validation.differences[rival], 1 / size)


def _resumed(earlier: Experiment, files: Files, fresh: TrialPlan) -> TrialPlan:
    """The same blocks go on from the next pair. A new trial would be a second roll of the dice."""
    plan = files.plan(TrialPlan)
    if earlier.verdict == "better" or (earlier.verdict == "worse" and plan.limits == fresh.limits):
        raise InputError(f"This candidate has had its trial. {earlier.reason}")
    pair, reached = 2 * plan.block, 0
    for unit in files.units(TrialProgress):
        unit.step, unit.when = (unit.step // pair + 1) * pair - 1, float("nan")
        files.save(unit)
        reached = max(reached, unit.step + 1)
    plan.steps, plan.limits = reached + fresh.steps, fresh.limits
    return plan


def stop(run: Run, kind: ExperimentKind) -> Experiment:
    registry = run.registry
    if (record := registry.read().running) is None or record.kind != kind:
        raise InputError(f"No {kind} of {run.settings.name!r} is running.")
    files, why = Files(registry, record.number), "A person stopped it."
    try:
        if kind == "trial":
            found = measured(record, files.plan(TrialPlan), files.units(TrialProgress))
            return registry.end_experiment(record, *found.ended(why))
        why += " " + said_of(files.plan(ProbePlan), files.units(ProbeProgress))
    except DamagedError as error:  # It must stop all the same.
        why += f" {error}"
    return registry.end_experiment(record, f"{record} has ended. {why}", None)


class _Announced(Document):
    ends: list[tuple[int, int]] = []
    """Each experiment's number, and which of its starts."""


def newly_ended(run: Run) -> list[Experiment]:
    """Each end is given once."""
    key = f"{run.settings.name}/announced.json"
    ended = {(e.number, e.starts): e for e in run.registry.read().experiments if not e.running}
    known = run.store.recall(key, _Announced, "Earlier ends are announced again.").ends
    if new := [each for which, each in ended.items() if which not in known]:
        run.store.save(key, _Announced(ends=[*ended]))
    return new


def _settings(run: Run) -> ControlPipeline:
    if not isinstance(run.settings, ControlPipeline):
        raise InputError(f"`kind: {run.settings.kind}` is not served, so it has no probe or trial.")
    return run.settings


def _planner(run: Run, dataset: Artifact, beliefs: Beliefs) -> Planner:
    settings = _settings(run)
    period = settings.service.period or dataset.manifest.summary.get("period")
    return Planner(settings, Dataset(dataset.path), dataset.reference, period, beliefs)


@contextmanager
def _starting(run: Run) -> Iterator[Ledger]:
    """One at a time. Planning is slow, and a second start would write over the first's files."""
    hand_backs, waiting = HandBacks(_settings(run), run.store), "Waiting for another start."
    with run.store.lock(f"{run.settings.name}/experiment", waiting):
        hand_backs.refresh()
        if running := (ledger := run.registry.read()).running:
            raise InputError(f"{running} is running. `rlpipe {running.kind} --stop` ends it.")
        if standing := hand_backs.standing:
            raise InputError(f"The service has {count(len(standing), 'hand-back')}. {standing[0]}")
        yield ledger


def _start(run: Run, record: Experiment, plan: Plan, needed: str) -> Experiment:
    registry = run.registry
    won = [winner.validation] if (winner := registry.read().winner) else []
    run.store.save(f"{registry.name}/pins/experiment.json", Pins(artifacts=[needed, *won]))
    run.store.save(Files(registry, record.number).plan_key, plan)
    registry.start_experiment(record)
    return record
