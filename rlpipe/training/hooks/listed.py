"""The hooks that a stage's `hooks` list names."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.config.env import EnvSettings
from rlpipe.config.hooks import (
    EarlyStoppingSettings,
    LogSettings,
    SnapshotSettings,
    ValidationRewardSettings,
)
from rlpipe.config.stage import Section
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.rollout import play_in
from rlpipe.errors import InputError
from rlpipe.policy.policy import Policy
from rlpipe.seeds import derive_seed, training_reset_seed
from rlpipe.training.experience.collector import Collector
from rlpipe.training.hooks.base import Hook
from rlpipe.training.hooks.custom import add_custom_hook, named_frames
from rlpipe.training.trainer import Trainer


class _Exploring(Policy):
    """Acts as the learner would collect."""

    def __init__(self, trainer: Trainer, seed: int) -> None:
        agent = trainer.loss_module.agent
        super().__init__(agent.header.spaces, agent.actor, agent.scaler)
        self._trainer = trainer
        self._random = np.random.default_rng([seed, trainer.collected_frames])

    def _act(self, observation: Tensor, mask: Tensor | None = None) -> Tensor:
        trainer, scaler = self._trainer, self.module.scaler
        state = scaler.observation(observation, mask)
        return scaler.raw_action(
            trainer.loss_module.explore(state, self._random, trainer.collected_frames)
        )


class ValidationReward(Hook):
    saved = ("previous",)

    def __init__(
        self, trainer: Trainer, settings: ValidationRewardSettings, env: EnvSettings, seed: int
    ) -> None:
        super().__init__(trainer)
        self.previous: int | None = None if settings.at_start else 0
        self._settings = settings
        self._seed = derive_seed(seed, "hook", settings.label)
        spaces = trainer.loss_module.agent.header.spaces
        self._pool = EnvPool(env, spaces.observation, settings.info)
        trainer.register_op("setup", self)
        trainer.register_op("shutdown", self._pool.close)

    def __call__(self) -> None:
        if self.previous is None or self.point_is_due(self.previous, self._settings.interval):
            self._play()
            self.previous = self.trainer.collected_frames

    def _play(self) -> None:
        trainer, settings, loss = self.trainer, self._settings, self.trainer.loss_module
        trainer.optimization_stepper.check()
        policy = Policy(loss.agent.header.spaces, loss.policy, loss.agent.scaler)
        if settings.exploration == "random":
            policy = _Exploring(trainer, self._seed)
        seeds = [training_reset_seed(self._seed, episode) for episode in range(settings.episodes)]
        with torch.random.fork_rng(devices=[]):  # an environment may draw from torch's stream
            played = play_in(self._pool, policy, seeds)
        values: dict[str, list[float]] = {
            "return": [p.total for p in played],
            "length": [p.length for p in played],
        }
        for key in settings.info:
            values[key] = [episode.info[key] for episode in played if key in episode.info]
            if not values[key]:
                raise InputError(f"hooks: no step of {self._pool.settings.label} had `{key}`.")
        for name, each in values.items():
            mean = float(np.mean(each))
            trainer.metrics.record(trainer.collected_frames, f"{settings.label}_{name}", mean)


class Log(Hook):
    saved = ("episodes",)

    def __init__(self, trainer: Trainer, settings: LogSettings) -> None:
        super().__init__(trainer)
        self.episodes = 0
        self._settings = settings
        self._scaler = trainer.loss_module.agent.scaler
        self._began = self._ended = self._updating = 0.0
        self._frames = 0
        if isinstance(trainer.collector, Collector):
            trainer.collector.on_episode.append(self._saw_episode)
            trainer.register_op("pre_steps_log", self._saw_frames)
        else:
            trainer.register_op("process_optim_batch", self._saw_batch)
        trainer.register_op("setup", self._restart_clock)
        trainer.register_op("pre_optim_steps", self._begin_updates)
        trainer.register_op("post_epoch", self._end_updates)
        trainer.before_points.append(self)

    def register(self, trainer: Trainer, name: str) -> None:
        trainer.register_module(name, self)

    def _saw_episode(self, total: float, length: int) -> None:
        self.episodes += 1

    def _saw_frames(self, frames: TensorDictBase) -> None:
        action = frames["action"].to(self._scaler.mean.device)
        self._add(frames["next", "reward"], self._scaler.action(action))

    def _saw_batch(self, batch: TensorDictBase) -> None:
        self._add(batch["reward"] / self._scaler.reward_scale, batch["action"])

    def _add(self, rewards: Tensor, scaled: Tensor) -> None:
        metrics = self.trainer.metrics
        if self._settings.rewards:
            metrics.add("reward_mean", float(rewards.sum()), len(rewards))
        if self._settings.actions:
            actions = scaled if self._scaler.choices else self._scaler.raw_action(scaled)
            for index, total in enumerate(actions.sum(0).tolist()):
                metrics.add(f"action_{index}", total, len(actions))

    def _restart_clock(self) -> None:
        self._ended, self._updating = time.perf_counter(), 0.0
        self._frames = self.trainer.collected_frames

    def _begin_updates(self) -> None:
        self._began = time.perf_counter()

    def _end_updates(self) -> None:
        self._updating += time.perf_counter() - self._began

    def __call__(self) -> None:
        trainer, metrics = self.trainer, self.trainer.metrics
        if self._settings.timings:
            steps, seconds = (
                trainer.collected_frames - self._frames,
                time.perf_counter() - self._ended,
            )
            metrics.add("seconds_updating", self._updating, steps)
            metrics.add("seconds_elsewhere", seconds - self._updating, steps)
            self._restart_clock()
        if self._settings.counters:
            metrics.set("updates", trainer.optimization_stepper.updates)
            if isinstance(trainer.collector, Collector):
                metrics.set("frames", trainer.collected_frames)
                metrics.set("episodes", self.episodes)


class Snapshots(Hook):
    saved = ("kept",)

    def __init__(self, trainer: Trainer, settings: SnapshotSettings) -> None:
        super().__init__(trainer)
        self.kept: list[tuple[int, dict[str, Tensor]]] = []
        self._settings = settings
        trainer.register_op("setup", self)

    def __call__(self) -> None:
        trainer = self.trainer
        if self.point_is_due(self.kept[-1][0] if self.kept else 0, self._settings.interval):
            trainer.optimization_stepper.check()
            weights = {name: w.cpu().clone() for name, w in trainer.loss_module.weights().items()}
            self.kept = [*self.kept, (trainer.collected_frames, weights)][-self._settings.keep :]

    def write(self, out: Path) -> None:
        (out / "snapshots").mkdir(exist_ok=True)
        for step, weights in self.kept:
            self.trainer.loss_module.save(out / f"snapshots/{step}.safetensors", weights, step)


class EarlyStopping(Hook):
    saved = ("seen", "best", "since_best")

    def __init__(self, trainer: Trainer, settings: EarlyStoppingSettings) -> None:
        super().__init__(trainer)
        self.seen = self.since_best = 0
        self.best: float | None = None
        self._settings = settings

    def __call__(self) -> None:
        trainer, settings = self.trainer, self._settings
        points = trainer.metrics.points.get(settings.metric, [])
        for _, value in points[self.seen :]:
            score = value if settings.mode == "max" else -value
            self.since_best += 1
            if self.best is None or score > self.best + settings.min_delta:
                self.best, self.since_best = score, 0
        self.seen = len(points)
        if trainer.finished and not points:
            trainer.warnings.append(
                f"Early stopping never saw `{settings.metric}`. The metrics are "
                f"{', '.join(sorted(trainer.metrics.points))}."
            )
        elif self.since_best >= settings.patience and not trainer.finished:
            trainer.stop_early(
                f"Stopped early at step {trainer.collected_frames:,}: the last {self.since_best} "
                f"points of {settings.metric} brought no improvement."
            )


def add_listed_hooks(
    trainer: Trainer, section: Section, env: EnvSettings | None, seed: int
) -> None:
    if section.hooks and isinstance(trainer.collector, Collector):
        trainer.register_op("batch_process", named_frames, layout=trainer.collector.replay.layout)
    for place, settings in enumerate(section.hooks):
        hook: Any
        match settings:
            case ValidationRewardSettings():
                assert env is not None
                hook = ValidationReward(trainer, settings, env, seed)
            case LogSettings():
                hook = Log(trainer, settings)
            case SnapshotSettings():
                hook = Snapshots(trainer, settings)
            case EarlyStoppingSettings():
                hook = EarlyStopping(trainer, settings)
            case _:
                add_custom_hook(trainer, settings, f"{section.stage}.hooks.{place}")
                continue
        hook.register(trainer, f"{section.stage}.hooks.{place}")
