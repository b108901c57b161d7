"""Saving a trainer on the way, and bringing it back bit for bit."""

import logging
import time
from typing import Any

from rlpipe.store.artifact import library_versions
from rlpipe.store.checkpoints import Checkpoints, Saved
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.state import pack, unpack
from rlpipe.training.trainer import Trainer

logger = logging.getLogger(__name__)


def _conditions(trainer: Trainer, learners: int) -> dict[str, Any]:
    """What decides a result's last bits."""
    return library_versions() | trainer.context.runtime.model_dump() | {"learners": learners}


class Resumable:
    def __init__(self, saved: Saved) -> None:
        self.step, self._frames, self._state = saved.step, saved.frames, unpack(saved.state)
        self.plan = ResolvedRuntime.model_validate(self._state["conditions"])

    def restore(self, trainer: Trainer, learners: int) -> None:
        for chunk in self._frames:
            trainer.collector.take_back(chunk)
        trainer.load_state_dict(self._state["trainer"])
        logger.info("Resuming from step %s.", f"{self.step:,}")
        then, now = self._state["conditions"], _conditions(trainer, learners)
        if changed := [key for key in now if then.get(key) != now[key]]:
            changes = ", ".join(f"{key} {then.get(key)} is now {now[key]}" for key in changed)
            logger.warning("The result may differ in its bits from an unbroken run's: %s.", changes)


class Checkpointer:
    """Call it at `post_tick`, so that it saves whole ticks."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, seconds: float) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._seconds = seconds
        self._saved_at = time.monotonic()
        self.saved_step = trainer.collected_frames

    def __call__(self) -> None:
        if time.monotonic() - self._saved_at >= self._seconds:
            self.save()

    def save(self) -> None:
        trainer = self._trainer
        if trainer.collected_frames == self.saved_step:
            return
        trainer.optimization_stepper.check()
        conditions = _conditions(trainer, trainer.optimization_stepper.learners)
        state = {"conditions": conditions, "trainer": trainer.state_dict()}
        frames = trainer.collector.frames_since(self.saved_step)
        self._checkpoints.save(trainer.collected_frames, pack(state), frames)
        self._saved_at, self.saved_step = time.monotonic(), trainer.collected_frames
