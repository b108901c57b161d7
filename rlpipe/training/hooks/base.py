"""The hooks that watch a stage: logging, the learning curve and the floor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torchrl.trainers import TrainerHookBase

from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import FinetuneStage, FloorSettings, StageSettings
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.rollout import play_in
from rlpipe.policy.agent import frozen_copy, save_agent
from rlpipe.policy.header import Header
from rlpipe.policy.policy import Policy
from rlpipe.seeds import training_reset_seed
from rlpipe.training.compute.kernels import use_kernels
from rlpipe.training.metrics import MOST_POINTS
from rlpipe.training.trainer import Trainer


class Hook(TrainerHookBase):  # type: ignore[misc]
    """Runs after each tick's updates."""

    saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that a resumed run needs."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def __call__(self) -> None:
        raise NotImplementedError

    def register(self, trainer: Trainer, name: str) -> None:
        trainer.register_module(name, self)
        trainer.register_op("post_steps", self)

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


class Logbook(Hook):
    """Closes the metrics' points, and warns once of values that no rewards could add up to."""

    saved = ("previous", "largest_reward", "warned")

    def __init__(self, trainer: Trainer, largest_reward: float, least_interval: int = 100) -> None:
        super().__init__(trainer)
        self.previous = 0
        self.largest_reward = largest_reward
        self.warned = False
        self._interval = max(least_interval, trainer.total_frames // MOST_POINTS)

    def saw_episode(self, total: float, length: int) -> None:
        self.trainer.metrics.add("collected_return", total)
        self.trainer.metrics.add("collected_length", length)
        self.largest_reward = max(self.largest_reward, abs(total) / length)

    def __call__(self) -> None:
        if not self.point_is_due(self.previous, self._interval):
            return
        trainer = self.trainer
        self.previous = trainer.collected_frames
        trainer.optimization_stepper.read()
        trainer.metrics.close_point(self.previous)
        for _, scaled in trainer.metrics.points.get("q", [])[-1:]:
            header = trainer.loss_module.agent.header
            most = self.largest_reward / (1 - header.gamma)
            q = scaled / header.scaling.reward_scale
            if abs(q) > 3 * most > 0 and not self.warned:
                self.warned = True
                trainer.warnings.append(
                    f"At step {self.previous:,} the critics' mean value is {q:.4g}, where the "
                    f"rewards allow at most ±{most:.4g}. They are diverging: lower "
                    "`learning_rate`, or turn `network.layer_norm` on."
                )


class Curve(Hook):
    """Scores the policy at intervals, and keeps the best."""

    saved = ("points", "best_weights")

    def __init__(
        self, trainer: Trainer, settings: StageSettings, mean_return: Callable[[], float]
    ) -> None:
        super().__init__(trainer)
        self.points: list[tuple[int, float]] = []
        self.best_weights: dict[str, torch.Tensor] = {}
        self._settings = settings
        self._mean_return = mean_return
        trainer.register_op("setup", self.catch_up)

    def catch_up(self) -> None:
        """Score frame 0 of fine-tuning, or a point that a failing environment cut short."""
        if not self.points and isinstance(self._settings, FinetuneStage):
            self._score()
        self()

    def __call__(self) -> None:
        previous = self.points[-1][0] if self.points else 0
        if self.point_is_due(previous, self._settings.eval_interval):
            self._score()

    def _score(self) -> None:
        trainer, loss = self.trainer, self.trainer.loss_module
        trainer.optimization_stepper.check()
        with torch.random.fork_rng(devices=[]):  # an environment may draw from torch's stream
            score = self._mean_return()
        self.points.append((trainer.collected_frames, score))
        since_best = len(self.points) - 1 - int(np.argmax([score for _, score in self.points]))
        if since_best == 0:
            self.best_weights = {name: w.clone() for name, w in loss.weights().items()}
        elif since_best == self._settings.patience and not trainer.finished:
            trainer.stop_early(
                f"Stopped early at step {trainer.collected_frames:,}: the last {since_best} "
                "points of the curve brought no new best."
            )


def add_played_curve(
    trainer: Trainer, env: EnvSettings, settings: StageSettings, seed: int
) -> None:
    """It plays in copies of the environment that are its own."""
    loss = trainer.loss_module
    pool = EnvPool(env, loss.agent.header.spaces.observation)
    seeds = [training_reset_seed(seed, "curve", i) for i in range(settings.eval_episodes)]

    def mean_return() -> float:
        actor = frozen_copy(loss.policy)
        use_kernels(actor, None)  # as the published policy will act
        policy = Policy(loss.agent.header.spaces, actor, loss.agent.scaler)
        return float(np.mean([episode.total for episode in play_in(pool, policy, seeds)]))

    Curve(trainer, settings, mean_return).register(trainer, "curve")
    trainer.register_op("shutdown", pool.close)


class Floor(Hook):
    """Ends collection when returns stay low. The stage then publishes the policy it began with."""

    saved = ("below",)

    def __init__(self, trainer: Trainer, settings: FloorSettings, header: Header) -> None:
        super().__init__(trainer)
        self.below = 0
        self._start = header, frozen_copy(trainer.loss_module.agent).state_dict()
        self._settings = settings

    def save_start(self, path: Path) -> None:
        save_agent(path, *self._start)

    @property
    def breached(self) -> bool:
        return self.below >= self._settings.episodes

    def saw_episode(self, total: float, length: int) -> None:
        if not self.breached:
            self.below = self.below + 1 if total < self._settings.min_return else 0

    def __call__(self) -> None:
        if self.breached:
            self.trainer.stop_early(
                f"Stopped at frame {self.trainer.collected_frames:,}: {self.below} collected "
                f"episodes in a row returned less than the floor of {self._settings.min_return:g}. "
                "The policy is the one that fine-tuning started from."
            )
