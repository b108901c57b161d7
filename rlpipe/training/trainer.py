"""The one trainer that every factory returns."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torchrl.trainers
from tensordict import TensorDictBase

from rlpipe.training.experience.batch import Sampled
from rlpipe.training.experience.driver import Driver
from rlpipe.training.loss import Objective
from rlpipe.training.metrics import Metrics
from rlpipe.training.stepper import Stepper

Kind = TypeVar("Kind")


class Trainer(torchrl.trainers.Trainer):  # type: ignore[misc]
    """TorchRL's loop and hooks. `collected_frames` counts updates in pretraining."""

    collected_frames: int
    collector: Driver
    loss_module: Any
    """An `Objective`. Each hook knows which kind it is given."""
    optimization_stepper: Stepper

    def __init__(
        self,
        *,
        loss: Objective,
        stepper: Stepper,
        collector: Driver,
        total_frames: int,
        updates_due: Callable[[int], int],
        sample: Callable[[int, int], Sampled],
        metrics: Metrics,
    ) -> None:
        """`updates_due` takes the frames so far, and `sample` an update's number and those."""
        super().__init__(
            collector=collector,
            total_frames=total_frames,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimization_stepper=stepper,
            progress_bar=False,
            auto_log_optim_steps=False,
        )
        self.metrics = metrics
        self.warnings: list[str] = []
        self.stopped_early = False
        self.contexts: list[Callable[[], contextlib.AbstractContextManager[Any]]] = []
        """What `train` runs inside."""
        self.before_points: list[Callable[[], None]] = []
        """Called after a tick's updates, before any hook closes the metrics' point."""
        self._updates_due = updates_due
        self._sample = sample
        self.register_module("collector", collector)
        self.register_module("loss", loss)
        self.register_module("metrics", metrics)

    def module(self, name: str) -> Any:
        """What was registered under this name, or None."""
        return self._modules.get(name)

    def modules_of(self, kind: type[Kind]) -> list[Kind]:
        return [module for module in self._modules.values() if isinstance(module, kind)]

    @property
    def finished(self) -> bool:
        return self.stopped_early or self.collected_frames >= self.total_frames

    def stop_early(self, reason: str) -> None:
        """End the stage for good after this tick, where `request_stop` only pauses it."""
        self.stopped_early = True
        self.warnings.append(reason)
        self.request_stop(reason)

    def train(self) -> None:
        """As TorchRL's, but a stage that is resumed at its end collects nothing more."""
        with contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            stack.callback(super()._shutdown_hook)
            super()._setup_hook()
            if not self.finished:
                super().train()

    def save_policy(self, path: str | Path) -> None:
        """Write the present policy as a checkpoint, for `load_policy` or `finetune.from`."""
        self.optimization_stepper.check()
        self.loss_module.save(Path(path), self.loss_module.weights(), self.collected_frames)

    def _setup_hook(self) -> None:
        """`train` has done it."""

    def _shutdown_hook(self) -> None:
        """`train` will do it, even if a setup hook fails."""

    def optim_steps(self, batch: TensorDictBase) -> None:
        due = self._updates_due(self.collected_frames) - self.optimization_stepper.updates
        if due:
            super().optim_steps(batch, optim_steps_per_batch=due)
        for measure in self.before_points:
            measure()

    def _process_optim_batch_hook(self, batch: TensorDictBase) -> Any:
        drawn = self._sample(self.optimization_stepper.updates, self.collected_frames)
        return super()._process_optim_batch_hook(drawn.as_tensordict())

    def _log(self, log_pbar: bool = False, **values: Any) -> None:
        # The base class would keep every value for ever.
        for name, value in values.items():
            self.metrics.add(name, float(value))

    def state_dict(self) -> dict[str, Any]:
        device = torch.device(self.optimization_stepper.plan.device)
        return {
            "frames": self.collected_frames,
            "warnings": self.warnings,
            "stopped_early": self.stopped_early,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
            "modules": {name: module.state_dict() for name, module in self._modules.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collected_frames = state["frames"]
        self.warnings, self.stopped_early = state["warnings"], state["stopped_early"]
        for name, module in self._modules.items():
            module.load_state_dict(state["modules"][name])
        self._optim_count = self.optimization_stepper.updates
        torch.set_rng_state(state["random"])
        device = torch.device(self.optimization_stepper.plan.device)
        if device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"], device)
