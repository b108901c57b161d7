"""What a pipeline last learned from, so that `retrain` can tell whether anything is new."""

import logging
from collections import Counter
from typing import Any

from pydantic import BaseModel

from rlpipe.pipeline import CHAMPION, RunResult, given_policy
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
    """A digest of every setting that bears on the verdict."""
    settings = run.settings
    start = settings.finetune.start if settings.finetune else None
    named = given_policy(run)[0] if start not in (None, CHAMPION) else None
    return digest_of(
        [
            settings.model_dump(mode="json", exclude=_NO_BEARING),
            run.kind.env_identity(),
            named.content if named else None,
        ]
    )


def recall(run: Run) -> RetrainState:
    try:
        return run.store.load(f"{run.settings.name}/learned.json", RetrainState) or RetrainState()
    except DamagedError as error:
        logger.warning("%s Every log counts as new.", error)
        return RetrainState()


def keep(run: Run, memory: RetrainState) -> None:
    needed = [*memory.experience, *filter(None, [memory.validation])]
    for lesson in filter(None, [memory.finished, memory.begun]):
        needed += [lesson.logs, lesson.dataset]
    run.store.save(f"{run.settings.name}/pins/learned.json", Pins(artifacts=needed))
    run.store.save(f"{run.settings.name}/learned.json", memory)


def remember(run: Run, lesson: RetrainInputs, result: RunResult) -> None:
    before = recall(run)
    experience = before.experience
    if result.finetune:
        experience = list(dict.fromkeys([*experience, result.finetune.artifact.reference]))
    now = RetrainState(
        finished=lesson,
        validation=result.validate.artifact.reference if result.validate else None,
        experience=experience[max(0, len(experience) - run.settings.retrain.keep_experience) :],
    )
    if now != before:
        keep(run, now)


def new_transitions(run: Run, logs: Artifact, earlier: Artifact | None) -> int:
    """How many transitions lie in episodes that the earlier dataset does not have."""
    if earlier and earlier.content == logs.content:
        return 0
    known = run.kind.episodes(earlier.path) if earlier else Counter()
    fresh = run.kind.episodes(logs.path) - known
    return sum(length * copies for (_, length), copies in fresh.items())
