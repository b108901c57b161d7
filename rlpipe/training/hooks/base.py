"""What rlpipe's own hooks share."""

from typing import Any, ClassVar

from torchrl.trainers import TrainerHookBase

from rlpipe.training.trainer import OWN_POINTS, Trainer

_POINTS = (
    "setup", "pre_steps_log", "pre_optim_steps", "process_optim_batch", "post_epoch", "post_steps",
    "shutdown", *OWN_POINTS,
)  # fmt: skip


class Hook(TrainerHookBase):  # type: ignore[misc]
    """Each method that has the name of a hook point is called at that point."""

    saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that a resumed run needs."""
    trainer: Trainer

    def register(self, trainer: Trainer, name: str) -> None:
        self.trainer = trainer
        if self.saved:
            trainer.register_module(name, self)
        for point in _POINTS:
            if op := getattr(self, point, None):
                trainer.register_op(point, op)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in self.saved:
            setattr(self, name, state_dict[name])

    def point_is_due(self, previous: int, interval: int) -> bool:
        frames = self.trainer.collected_frames
        return frames > previous and (
            frames // interval > previous // interval or self.trainer.finished
        )
