"""What a pipeline last learned from, so that `retrain` can tell whether anything is new."""

from typing import Any

from pydantic import BaseModel

from rlpipe.pipeline import STAGES, RunResult, given_policy
from rlpipe.stages.base import Run
from rlpipe.stages.terms import only_upgraded, terms_from
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import Document
from rlpipe.store.gc import Pins
from rlpipe.validation.evidence import CHAMPION

_NO_BEARING: dict[str, Any] = {
    "store": True,
    "runtime": True,
    "loggers": True,
    "retrain": True,
    "sweep": True,
    "service": True,
    "data": {"path", "settle_seconds"},  # The logs count by their content.
}


class RetrainInputs(BaseModel):
    logs: str
    """The dataset of the logs alone, as `stage/identity`."""
    dataset: str
    """What is trained on: the logs, perhaps joined by earlier experience."""
    terms: str


class RetrainState(Document):
    finished: RetrainInputs | None = None
    validation: str | None = None
    """That of the finished run."""
    begun: RetrainInputs | None = None
    """A retraining that has not ended, and may have checkpoints."""
    attempts: int = 0
    experience: list[str] = []
    """Fine-tuning artifacts whose frames may join the log, oldest first."""


def terms_of(run: Run) -> str:
    """Of every setting that bears on the verdict, and of the code that the stages' recipes name."""
    settings = run.settings
    start = settings.finetune.start if settings.finetune else None
    named = given_policy(run)[0] if start not in (None, CHAMPION) else None
    return terms_from(
        settings.model_dump(mode="json", exclude=_NO_BEARING),
        run.kind.env_identity(),
        named.content if named else None,
        [stage.settings(run) for stage in STAGES if not stage.absent(run)],
    )


def recall(run: Run) -> RetrainState:
    key = f"{run.settings.name}/learned.json"
    state = run.store.recall(key, RetrainState, "Every log counts as new.")
    last = state.finished
    if last and only_upgraded(run, last.terms, state.validation, exclude=_NO_BEARING):
        last.terms = terms_of(run)
        keep(run, state)
    return state


def keep(run: Run, state: RetrainState) -> None:
    needed = [*state.experience, *filter(None, [state.validation])]
    for inputs in filter(None, [state.finished, state.begun]):
        needed += [inputs.logs, inputs.dataset]
    run.store.save(f"{run.settings.name}/pins/learned.json", Pins(artifacts=needed))
    run.store.save(f"{run.settings.name}/learned.json", state)


def remember(run: Run, inputs: RetrainInputs, result: RunResult) -> None:
    before = recall(run)
    experience = before.experience
    if result.finetune:
        experience = list(dict.fromkeys([*experience, result.finetune.artifact.reference]))
    now = RetrainState(
        finished=inputs,
        validation=result.validate.artifact.reference if result.validate else None,
        experience=experience[max(0, len(experience) - run.settings.retrain.keep_experience) :],
    )
    if now != before:
        keep(run, now)


def new_transitions(run: Run, logs: Artifact, earlier: Artifact | None) -> int:
    """How many the earlier dataset does not have."""
    # An upgrade may read the same files into another dataset.
    if earlier and earlier.manifest.inputs == logs.manifest.inputs:
        return 0
    return run.kind.new_transitions(logs.path, earlier.path if earlier else None)
