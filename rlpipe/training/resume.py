"""Saving a trainer on the way, and bringing it back bit for bit."""

import importlib.metadata
import logging
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

from rlpipe.store.checkpoints import Checkpoints
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.state import pack, unpack
from rlpipe.training.trainer import Trainer

logger = logging.getLogger(__name__)


@cache
def _versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("rlpipe", "torch", "numpy")}


@dataclass(frozen=True)
class Resumable:
    step: int
    plan: ResolvedRuntime
    versions: dict[str, str]
    trainer: dict[str, Any]
    frames: list[bytes]
    learners: int

    @classmethod
    def latest(cls, checkpoints: Checkpoints) -> "Resumable | None":
        if (saved := checkpoints.latest()) is None:
            return None
        state = unpack(saved.state)
        plan = ResolvedRuntime.model_validate(state["plan"])
        return cls(
            saved.step,
            plan,
            state["versions"],
            state["trainer"],
            saved.frames,
            state.get("learners", 1),
        )

    def restore(self, trainer: Trainer, learners: int = 1) -> None:
        for chunk in self.frames:
            trainer.collector.take_back(chunk)
        trainer.load_state_dict(self.trainer)
        logger.info("Resuming from step %s.", f"{self.step:,}")
        then = self.versions | self.plan.model_dump() | {"learners": self.learners}
        now = (
            _versions() | trainer.optimization_stepper.runtime.model_dump() | {"learners": learners}
        )
        if changes := [
            f"{key} {then.get(key)} is now {now[key]}" for key in now if then.get(key) != now[key]
        ]:
            logger.warning(
                "The result may differ in its bits from an unbroken run's: %s.", ", ".join(changes)
            )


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
        state = {
            "plan": trainer.optimization_stepper.runtime.model_dump(),
            "learners": trainer.optimization_stepper.learners,
            "versions": _versions(),
            "trainer": trainer.state_dict(),
        }
        frames = trainer.collector.frames_since(self.saved_step)
        self._checkpoints.save(trainer.collected_frames, pack(state), frames)
        self._saved_at, self.saved_step = time.monotonic(), trainer.collected_frames
