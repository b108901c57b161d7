"""One stage alone. Each finds its input in the store, and never pretrains on its own."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

from rlpipe.config import schema
from rlpipe.errors import InputError, NoRewardError
from rlpipe.ingest.findings import log_warnings
from rlpipe.pipeline import (
    STAGES,
    Chain,
    Stage,
    found,
    given_policy,
    named_policy,
    reference_of,
    stages_of,
)
from rlpipe.policy.header import Label, read_header
from rlpipe.stages import validate as validation
from rlpipe.stages.base import PolicyRef, Run, TrainingResult
from rlpipe.stages.finetune import uses_simulator
from rlpipe.stages.fit import FitResult, fit, settings_of
from rlpipe.stages.ingest import IngestResult, ingest
from rlpipe.stages.pretrain import imitated, pretrain
from rlpipe.stages.promote import PromotionResult, promote
from rlpipe.stages.training import section_of
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import digest_of
from rlpipe.store.registry_records import Ledger, Verdict
from rlpipe.training.handoff import Inputs
from rlpipe.validation.evidence import CHAMPION, PID
from rlpipe.validation.gate.notices import warn_of_idle_settings
from rlpipe.validation.own_controller import OwnPolicy

if TYPE_CHECKING:
    from rlpipe.training.trainer import Trainer

logger = logging.getLogger(__name__)


def alone(run: Run, name: str, source: str | None) -> Any:
    """Any stage but promotion, from the input that `source` names or else from the store's."""
    if name == "ingest":
        return ingest_alone(run)
    if name == "fit":
        return fit_alone(run, source)[1]
    if name == "validate":
        return validate_alone(run, [source] if source else [])
    return train_alone(run, name, None if name == "finetune" else source)


def ingest_alone(run: Run) -> IngestResult:
    return run.step("ingest", _ingest_and_remind)


def _ingest_and_remind(run: Run) -> IngestResult:
    """A reused dataset's warnings are given again, since they bear on what is learned from it."""
    result = ingest(run)
    if result.reused:
        log_warnings(result.findings)
    return result


def fit_alone(run: Run, source: str | None = None) -> tuple[Artifact, FitResult]:
    """The dataset and its model, for which a log with no reward will do."""
    data = settings_of(run).data
    assert data is not None

    try:
        dataset = _artifact_at(run, source, "ingest") or ingest_alone(run).artifact
    except NoRewardError:
        run = replace(run, settings=run.settings.changed(data=data.changed(reward="0")))
        dataset = ingest_alone(run).artifact
    run.kind.check(dataset.path)
    return dataset, run.step("fit", fit, dataset)


def train_alone(run: Run, name: str, source: str | None = None) -> TrainingResult:
    """A `source` that is no dataset of this store is read as a log: it is also `data.path`."""
    stage = stage_named(run, name)
    start = run.settings.finetune and run.settings.finetune.start
    if name == "finetune" and start == CHAMPION and not given_policy(run)[0]:
        raise InputError(
            f"{run.settings.name} has no champion to start from yet. `rlpipe run` pretrains one."
        )
    dataset = _artifact_at(run, source, "ingest") or ingest_alone(run).artifact
    warn_of_idle_settings(run.settings)
    run.kind.check(dataset.path)
    if not getattr(found(run, dataset), name):
        run.kind.try_env(dataset.path)
    chain = stage.carry_out(run, chain_before(run, dataset, stage))
    return cast(TrainingResult, getattr(chain, name))


def make_trainer(run: Run, name: str, start: str | Path | None) -> "Trainer":
    """A stage's trainer, for callers who drive it themselves."""
    from rlpipe.training.hooks.loggers import add_loggers

    if name not in ("pretrain", "finetune"):
        raise InputError(f"`stage` should be pretrain or finetune, not {name!r}.")
    if name == "pretrain" and imitated(run):
        raise InputError("The policy in `finetune.from` takes the place of pretraining's trainer.")
    section, online = section_of(run, stage_named(run, name).name), name == "finetune"
    given = given_policy(run)[0] if online and not start else None
    policy = named_policy(run, str(start)) if start else given
    dataset = ingest(run).artifact
    if imitated(run) and online and not start:
        policy = pretrain(run, dataset).checkpoint
    simulator = fit(run, dataset).artifact.path if online and uses_simulator(run) else None
    inputs = Inputs(dataset.path, policy.path if policy else None, simulator)
    trainer = run.kind.trainer(section, inputs)
    trainer.optimization_stepper.expect_changes()
    add_loggers(trainer, run.settings.loggers, run.settings.name, f"{name}-{uuid4().hex[:20]}")
    return trainer


def chain_before(run: Run, dataset: Artifact, stage: Stage) -> Chain:
    chain = Chain.of(run, dataset)
    for earlier in stages_of(run):
        if STAGES.index(earlier) >= STAGES.index(stage):
            break
        if earlier.on_demand or imitated(run):
            chain = earlier.carry_out(run, chain)
        elif (longer := earlier.look_up(run, chain)) is None:
            raise _missing("pretrained policy", earlier.name)
        else:
            chain = longer
    return chain


def stage_named(run: Run, name: str) -> Stage:
    stage = next(stage for stage in STAGES if stage.name == name)
    if reason := stage.absent(run):
        raise InputError(reason)
    return stage


def validate_alone(
    run: Run,
    sources: Sequence[str],
    dataset: Artifact | None = None,
    with_pid: bool = False,
) -> validation.ValidationResult:
    named = dict(pair for source in sources for pair in _candidate_at(run, source).items())
    if len(named) < len(sources):
        raise InputError("One validation takes one pretrained and one fine-tuned policy at most.")
    dataset = dataset or ingest_alone(run).artifact
    candidates = named or _candidates_in_store(run, dataset)
    if with_pid and (fitted := found(run, dataset, before="pretrain").fit) and fitted.pid:
        candidates[PID] = fitted.pid
    if not validation.find(run, dataset, candidates):
        run.kind.try_env(dataset.path)
    return run.step("validate", validation.validate, dataset, candidates)


def promote_alone(
    run: Run, source: str | None, approve: bool, candidate: str | None = None
) -> PromotionResult:
    """`candidate` is the start of the SHA-256 of the weights that are meant."""
    ledger = run.registry.read()
    if earlier := _artifact_at(run, source, "validate"):
        scores = _validated_again(run, earlier)
    elif source:
        scores = validate_alone(run, [source])
    elif candidate:
        scores = as_judged(run, ledger.verdict_on(candidate))
    elif ledger.winner:
        scores = as_judged(run, ledger.winner)
    else:
        scores = _latest_validation(run, ledger)
    weights = scores.candidates[scores.candidate].content
    if candidate and not weights.startswith(candidate):
        raise InputError(f"This validation's candidate is {weights[:12]}, and not {candidate}.")
    if approve and not (source or candidate or ledger.winner):
        _check_unambiguous(ledger, weights)
    return run.step("promote", promote, scores, approve)


def promote_winner(run: Run) -> None:
    """A candidate that has won its trial goes before the gate, ahead of any newer one."""
    if (ledger := run.registry.read()).winner and not ledger.hold:
        verdict = run.step("promote", promote, as_judged(run, ledger.winner))
        logger.info("%s", verdict.reason)


def _check_unambiguous(ledger: Ledger, weights: str) -> None:
    """A person may have read the report of any candidate that waited."""
    waiting = ledger.waiting()
    if any(verdict.weights != weights for _, verdict in waiting):
        listed = "".join(
            f"\n  {verdict.candidate_id}, judged at {entry.at:%Y-%m-%d %H:%M} UTC"
            for entry, verdict in waiting
        )
        raise InputError(
            "There has been more than one candidate since the last decision. Add `--candidate ID`, "
            f"as the report that you read gives it. These have waited:{listed}"
        )


def _candidates_in_store(run: Run, dataset: Artifact) -> dict[str, PolicyRef]:
    chain = found(run, dataset, before="validate")
    commands = [stage.name for stage in stages_of(run)[:-1] if not stage.on_demand]
    lacking = [name for name in commands if not getattr(chain, name)]
    if not chain.candidates:
        raise _missing("trained policy", lacking[0])
    if lacking:
        logger.warning("Only the pretrained policy is judged: `rlpipe %s` has not run.", lacking[0])
    return chain.candidates


def _latest_validation(run: Run, ledger: Ledger) -> validation.ValidationResult:
    dataset = ingest_alone(run).artifact
    candidates = found(run, dataset, before="validate").candidates
    if candidates and (scores := validation.find(run, dataset, candidates)):
        return scores
    if candidates and validation.find(run, dataset, candidates, "search"):  # `--until validate`
        return run.step("validate", validation.validate, dataset, candidates)
    # Logs keep arriving, and rlpipe may be upgraded, while a candidate waits.
    if waiting := ledger.waiting():
        logger.info("Nothing newer was validated, so the candidate that waits is judged.")
        return as_judged(run, waiting[0][1])
    raise _missing("validation", "validate")


def as_judged(run: Run, verdict: Verdict) -> validation.ValidationResult:
    if (artifact := run.store.get(verdict.validation)) is None:
        raise InputError(f"Candidate {verdict.candidate_id} is no longer in the store.")
    return _validated_again(run, artifact)


def _validated_again(run: Run, earlier: Artifact) -> validation.ValidationResult:
    """An earlier validation's candidates under this pipeline's gate: reused, if nothing changed."""

    def parent(role: str) -> Artifact:
        reference = earlier.manifest.parents.get(role)
        if reference and (artifact := run.store.get(reference)):
            return artifact
        raise InputError(
            f"The {role} input of {earlier.path} is not in this store. Give --from the policy."
        )

    candidates = {}
    for name, content in earlier.manifest.inputs.items():
        if name != CHAMPION:
            holder = parent(name)
            file = holder.file_with(content)
            assert file is not None
            candidates[name] = PolicyRef(file, content, holder.reference)
    return validation.validate(run, parent("dataset"), candidates)


def _candidate_at(run: Run, source: str) -> dict[str, PolicyRef]:
    if theirs := OwnPolicy.named(source, "--from", run.settings):
        return {"pretrained": PolicyRef(Path(source), digest_of(theirs.identity), own=theirs)}
    policy = named_policy(run, source)
    if read_header(policy.path, Label).algorithm == PID:
        return {PID: policy}
    if policy.origin:
        offline = policy.origin.startswith("pretrain/")
    else:
        ours = schema.choices_among(schema.types_at(type(run.settings), ("pretrain", "algorithm")))
        own = run.settings.pretrain and run.settings.pretrain.algorithm
        offline = read_header(policy.path, Label).algorithm in [*ours, own]
    return {"pretrained" if offline else "finetuned": policy}


def _artifact_at(run: Run, source: str | None, stage: str) -> Artifact | None:
    if source is None or Path(source).parent.name != stage or not Path(source).name.isalnum():
        return None
    return run.store.get(reference_of(Path(source)))


def _missing(what: str, command: str) -> InputError:
    return InputError(
        f"The store has no {what} for this log and these settings. Run `rlpipe {command}` first, "
        "with the same --set options, or name a policy with --from PATH."
    )
