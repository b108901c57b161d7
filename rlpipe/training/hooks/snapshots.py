"""The `snapshots` hook."""

from pathlib import Path

from torch import Tensor

from rlpipe.config.hooks import SnapshotSettings
from rlpipe.training.hooks.base import Hook


class Snapshots(Hook):
    saved = ("kept",)

    def __init__(self, settings: SnapshotSettings) -> None:
        self.kept: list[tuple[int, dict[str, Tensor]]] = []
        self._settings = settings

    def post_steps(self) -> None:
        trainer = self.trainer
        if self.point_is_due(self.kept[-1][0] if self.kept else 0, self._settings.interval):
            trainer.optimization_stepper.check()
            weights = {name: w.cpu().clone() for name, w in trainer.loss_module.weights().items()}
            self.kept = [*self.kept, (trainer.collected_frames, weights)][-self._settings.keep :]

    setup = post_steps

    def publish(self, out: Path) -> None:
        (out / "snapshots").mkdir(exist_ok=True)
        for step, weights in self.kept:
            self.trainer.loss_module.save(out / f"snapshots/{step}.safetensors", weights, step)
