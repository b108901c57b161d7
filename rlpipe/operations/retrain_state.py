"""What a pipeline last learned from, so that `retrain` can tell whether anything is new."""

import logging
from typing import Any

from pydantic import BaseModel

from rlpipe.pipeline import CHAMPION, STAGES, RunResult, given_policy
from rlpipe.stages.base import Run
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import DamagedError, Document, digest_of
from rlpipe.store.gc import Pins

logger = logging.getLogger(__name__)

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
    """Digests of every setting that bears on the verdict, and of the stages' recipes."""
    settings = run.settings
    start = settings.finetune.start if settings.finetune else None
    named = given_policy(run)[0] if start not in (None, CHAMPION) else None
    of_settings = digest_of(
        [
            settings.model_dump(mode="json", exclude=_NO_BEARING),
            run.kind.env_identity(),
            named.content if named else None,
        ]
    )
    recipes = {stage.name: stage.settings(run) for stage in STAGES if not stage.absent(run)}
    return f"{of_settings}:{digest_of({name: each for name, each in recipes.items() if each})}"


def recall(run: Run, may_write: bool = True) -> RetrainState:
    try:
        state = run.store.load(f"{run.settings.name}/learned.json", RetrainState) or RetrainState()
    except DamagedError as error:
        logger.warning("%s Every log counts as new.", error)
        return RetrainState()
    # Release 0.1.0 kept no digest of the recipes, so they are taken to be as they are now.
    for inputs in filter(None, [state.finished, state.begun]):
        if ":" not in inputs.terms and (terms := terms_of(run)).startswith(f"{inputs.terms}:"):
            inputs.terms = terms
            if may_write:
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
    """How many transitions lie in episodes that the earlier dataset does not have."""
    if earlier and earlier.content == logs.content:
        return 0
    return run.kind.new_transitions(logs.path, earlier.path if earlier else None)
