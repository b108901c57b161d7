"""The one trainer of every algorithm, and what its hooks share."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import torchrl.trainers
from tensordict import TensorDict, TensorDictBase
from torch.optim import Optimizer
from torchrl.trainers import TrainerHookBase

from rlpipe.config.stage import Section
from rlpipe.training.compute.plan import TorchContext
from rlpipe.training.experience.batch import as_tensordict
from rlpipe.training.experience.driver import BatchSource, Driver
from rlpipe.training.loss import Loss, Objective
from rlpipe.training.metrics import Metrics
from rlpipe.training.optimizers import JointOptimizer
from rlpipe.training.stepper import Stepper

OWN_POINTS = (
    "around_train", "episode_end", "loss_terms", "post_updates", "post_tick", "save_policy",
    "publish",
)  # fmt: skip
"""What `register_op` takes besides TorchRL's points. docs/extending.md says when each fires."""
_GIVEN_FRAMES = (
    "batch_process", "pre_steps_log", "pre_epoch_log", "pre_epoch", "post_epoch_log",
    "post_steps_log",
)  # fmt: skip
_POINTS = (
    "setup", "pre_steps_log", "pre_optim_steps", "process_optim_batch", "post_epoch", "post_steps",
    "shutdown", *OWN_POINTS,
)  # fmt: skip


class Trainer(torchrl.trainers.Trainer):  # type: ignore[misc]
    """TorchRL's loop and hooks. `collected_frames` counts updates in pretraining."""

    collected_frames: int
    collector: Driver
    loss_module: Objective
    optimization_stepper: Stepper
    optimizer: JointOptimizer

    def __init__(
        self,
        loss: Objective,
        source: BatchSource,
        stepper: Stepper,
        section: Section,
        context: TorchContext,
        metrics: Metrics,
    ) -> None:
        self._own_ops: dict[str, list[Callable[..., Any]]] = {point: [] for point in OWN_POINTS}
        self._frames_are_watched = False
        super().__init__(
            collector=source.driver,
            total_frames=section.ticks,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=JointOptimizer(stepper.optimizers.values()),
            optimization_stepper=stepper,
            progress_bar=False,
            auto_log_optim_steps=False,
        )
        self.context = context
        self.metrics = metrics
        self.warnings: list[str] = []
        self.choice: str | None = None
        """What `algorithm: auto` chose, and why."""
        self.stopped_early = False
        self._updates_due = section.updates_due
        self._sample = source.sample
        self.register_module("collector", source.driver)
        self.register_module("loss", loss)
        self.register_module("metrics", metrics)

    def register_op(self, dest: str, op: Callable[..., Any], **kwargs: Any) -> None:
        stepper, call = self.optimization_stepper, partial(op, **kwargs)
        if dest == "loss_terms":
            stepper.add_terms(call)
        elif dest == "post_loss":
            stepper.process_terms(partial(_only_watching, call))
        elif dest == "process_loss":
            stepper.process_terms(call)
        elif dest == "optimizer":
            stepper.hand_over(call, getattr(op, "optimizer", None) or self.optimizer)
        elif dest in OWN_POINTS:
            self._own_ops[dest].append(call)
        else:
            if dest in _GIVEN_FRAMES:
                self._frames_are_watched = True
                self.collector.keep_info()
            super().register_op(dest, op, **kwargs)

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """By group, where `optimizer` is all of them as one."""
        return {name: each.optimizer for name, each in self.optimization_stepper.optimizers.items()}

    def fire(self, point: str, *arguments: Any) -> list[Any]:
        return [op(*arguments) for op in self._own_ops[point]]

    def module(self, name: str) -> Any:
        """What was registered under this name, or None."""
        return self._modules.get(name)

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
            for context in [*self.fire("around_train"), self.context]:
                stack.enter_context(context)
            stack.callback(super()._shutdown_hook)
            super()._setup_hook()
            if not self.finished:
                super().train()

    def save_policy(self, path: str | Path) -> None:
        """Write the present policy as a checkpoint, for `load_policy` or `finetune.from`."""
        if not any(self.fire("save_policy", Path(path))):
            self.optimization_stepper.check()
            self.loss_module.save(Path(path), self.loss_module.weights(), self.collected_frames)

    def _setup_hook(self) -> None:
        """`train` has done it."""

    def _shutdown_hook(self) -> None:
        """`train` will do it, even if a setup hook fails."""

    def _process_batch_hook(self, tick: TensorDictBase) -> Any:
        for episode in self.collector.ended:
            self.fire("episode_end", episode)
        if not self._frames_are_watched:  # naming them would take a fiftieth of a small update
            return tick
        if (frames := self.collector.named(tick)) is not None:
            return super()._process_batch_hook(frames)
        if self._batch_process_ops:  # nothing is collected, so these hooks see logged steps
            _with_nested_keys(self._draw(), self.loss_module, super()._process_batch_hook)
        return tick

    def optim_steps(self, batch: TensorDictBase) -> None:
        due = self._updates_due(self.collected_frames) - self.optimization_stepper.updates
        if due and self.loss_module.learning:
            super().optim_steps(batch, optim_steps_per_batch=due)
        self.fire("post_updates")

    def _draw(self) -> TensorDictBase:
        return as_tensordict(self._sample(self.optimization_stepper.updates, self.collected_frames))

    def _process_optim_batch_hook(self, batch: TensorDictBase) -> Any:
        if not (self._process_optim_batch_ops or self._post_optim_log_ops):
            return self._sample(self.optimization_stepper.updates, self.collected_frames)
        return _with_nested_keys(self._draw(), self.loss_module, super()._process_optim_batch_hook)

    def _post_steps_log_hook(self, batch: TensorDictBase) -> None:
        super()._post_steps_log_hook(batch)
        self.fire("post_tick")

    def _log(self, log_pbar: bool = False, **values: Any) -> None:
        # The base class would keep every value for ever.
        for name, value in values.items():
            self.metrics.add(name, float(value))

    def state_dict(self) -> dict[str, Any]:
        return {
            "frames": self.collected_frames,
            "warnings": self.warnings,
            "stopped_early": self.stopped_early,
            "modules": {name: module.state_dict() for name, module in self._modules.items()},
            **self.context.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.collected_frames = state["frames"]
        self.warnings, self.stopped_early = state["warnings"], state["stopped_early"]
        for name, module in self._modules.items():
            module.load_state_dict(state["modules"][name])
        self._optim_count = self.optimization_stepper.updates
        self.context.load_state_dict(state)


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


def _only_watching(op: Callable[..., Any], batch: TensorDictBase, terms: TensorDictBase) -> None:
    op(batch)


def _with_nested_keys(
    batch: TensorDictBase, loss: Objective, hooks: Callable[[TensorDictBase], TensorDictBase]
) -> TensorDictBase:
    """TorchRL's own hooks look under `next`. What they change there reaches the loss."""
    if not (isinstance(loss, Loss) and "reward" in batch):
        return hooks(batch)
    # In raw units, since a hook may have taken its statistics from collected frames.
    scale = loss.agent.scaler.reward_scale
    reward, observation = batch["reward"][:, None] / scale, batch["next_observation"]
    ended = batch["discount"][:, None] == 0
    after: Any = {"observation": observation, "reward": reward, "terminated": ended, "done": ended}
    batch["next"] = TensorDict(after, batch.shape).clone()
    batch = hooks(batch)
    if not torch.equal(changed := batch.get(("next", "reward"), reward), reward):
        batch["reward"] = changed[:, 0] * scale
    if not torch.equal(changed := batch.get(("next", "observation"), observation), observation):
        batch["next_observation"] = changed
    return batch
