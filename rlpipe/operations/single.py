"""One stage alone. Each finds its input in the store, and never trains an earlier stage."""

import logging
from pathlib import Path

from rlpipe.config import schema
from rlpipe.errors import InputError
from rlpipe.operations.retrain_state import recall, terms_of
from rlpipe.pipeline import CHAMPION, Route, Step, Trained, named_policy, reference_of, route_of
from rlpipe.policy.header import Label, read_header
from rlpipe.stages import finetune as finetuning
from rlpipe.stages import pretrain as pretraining
from rlpipe.stages import validate as validation
from rlpipe.stages.base import PolicyRef, Run, TrainingResult
from rlpipe.stages.ingest import IngestResult, ingest_and_remind
from rlpipe.stages.promote import PromotionResult, promote
from rlpipe.stages.training import result_of
from rlpipe.store.artifact import Artifact

logger = logging.getLogger(__name__)


def ingest_alone(run: Run, step: Step) -> IngestResult:
    return step("ingest", lambda: ingest_and_remind(run))


def pretrain_alone(run: Run, step: Step, source: str | None) -> TrainingResult:
    """A `source` that is no dataset of this store is read as a log: it is also `data.path`."""
    if run.settings.pretrain is None:
        raise InputError(
            "This pipeline has no pretraining: `pretrain` is null, in it or its recipe."
        )
    dataset = _artifact_at(run, source, "ingest") or ingest_alone(run, step).artifact
    return step("pretrain", lambda: pretraining.pretrain(run, dataset))


def finetune_alone(run: Run, step: Step) -> TrainingResult:
    if run.settings.env is None:
        raise InputError("Fine-tuning needs an environment. Add `env` to the pipeline file.")
    if run.settings.finetune is None:
        raise InputError("This pipeline has `finetune: null`. Remove that line to fine-tune.")
    route = route_of(run)
    if run.settings.finetune.start == CHAMPION and route.start is None:
        raise InputError(
            f"{run.settings.name} has no champion to start from yet. `rlpipe run` pretrains one."
        )
    dataset = ingest_alone(run, step).artifact
    start = trained_so_far(run, dataset, route).start
    if route.pretrains and start is None:
        raise _missing("pretrained policy", "pretrain")
    return step("finetune", lambda: finetuning.finetune(run, dataset, start))


def validate_alone(run: Run, step: Step, source: str | None) -> validation.ValidationResult:
    named = _candidate_at(run, source) if source else None
    dataset = ingest_alone(run, step).artifact
    candidates = named or _candidates_in_store(run, dataset)
    return step("validate", lambda: validation.validate(run, dataset, candidates))


def promote_alone(run: Run, step: Step, source: str | None, approve: bool) -> PromotionResult:
    if earlier := _artifact_at(run, source, "validate"):
        scores = _validated_again(run, earlier)
    elif source:
        scores = validate_alone(run, step, source)
    else:
        scores = _latest_validation(run, step)
    return step("promote", lambda: promote(run, scores, approve))


def trained_so_far(run: Run, dataset: Artifact, route: Route) -> Trained:
    """The training that the store already holds for these settings."""
    offline = online = None
    if route.pretrains and (found := run.store.find(pretraining.recipe(run, dataset))):
        offline = result_of(found)
    start = Trained(route, offline, None).start
    can_start = route.finetunes and (start or not route.pretrains)
    if can_start and (found := run.store.find(finetuning.recipe(run, dataset, start))):
        online = result_of(found)
    return Trained(route, offline, online)


def _candidates_in_store(run: Run, dataset: Artifact) -> dict[str, PolicyRef]:
    route = route_of(run)
    trained = trained_so_far(run, dataset, route)
    if not trained.candidates:
        raise _missing("trained policy", "pretrain" if route.pretrains else "finetune")
    if route.finetunes and trained.finetune is None:
        logger.warning("Only the pretrained policy is judged: `rlpipe finetune` has not run.")
    return trained.candidates


def _latest_validation(run: Run, step: Step) -> validation.ValidationResult:
    dataset = ingest_alone(run, step).artifact
    candidates = trained_so_far(run, dataset, route_of(run)).candidates
    if candidates and (found := validation.find(run, dataset, candidates)):
        return found
    # Logs keep arriving while a scheduled run's candidate waits for approval.
    memory = recall(run)
    is_current = not candidates and memory.finished and memory.finished.terms == terms_of(run)
    if is_current and memory.validation and (artifact := run.store.get(memory.validation)):
        logger.info("Nothing was trained on the newest logs, so the last run's policy is judged.")
        return _validated_again(run, artifact)
    raise _missing("validation", "validate")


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
            file = next(file for file, held in holder.manifest.files.items() if held == content)
            candidates[name] = PolicyRef(holder.path / file, content, holder.reference)
    return validation.validate(run, parent("dataset"), candidates)


def _candidate_at(run: Run, source: str) -> dict[str, PolicyRef]:
    policy = named_policy(run, source)
    if policy.origin:
        offline = policy.origin.startswith("pretrain/")
    else:
        algorithms = schema.types_at(type(run.settings), ("pretrain", "algorithm"))
        offline = read_header(policy.path, Label).algorithm in schema.choices_among(algorithms)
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
