"""The hooks that watch a stage: logging, the learning curve and the floor."""

from typing import Any, ClassVar

import numpy as np
import torch
from torchrl.trainers import TrainerHookBase

from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import FloorSettings, OnlineSettings, StageSettings
from rlpipe.envs.play import play_in
from rlpipe.envs.pool import EnvPool
from rlpipe.policy.agent import frozen_copy
from rlpipe.policy.policy import Policy
from rlpipe.seeds import training_reset_seed
from rlpipe.training.kernels import use_kernels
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

    def __init__(self, trainer: Trainer, largest_reward: float) -> None:
        super().__init__(trainer)
        self.previous = 0
        self.largest_reward = largest_reward
        self.warned = False
        self._interval = max(100, trainer.total_frames // MOST_POINTS)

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
        header = trainer.loss_module.agent.header
        most = self.largest_reward / (1 - header.gamma)
        for _, scaled in trainer.metrics.points.get("q", [])[-1:]:
            q = scaled / header.scaling.reward_scale
            if abs(q) > 3 * most > 0 and not self.warned:
                self.warned = True
                trainer.warnings.append(
                    f"At step {self.previous:,} the critics' mean value is {q:.4g}, where the "
                    f"rewards allow at most ±{most:.4g}. They are diverging: lower "
                    "`learning_rate`, or turn `network.layer_norm` on."
                )


class Curve(Hook):
    """Scores the policy in copies of the environment that are its own, and keeps the best."""

    saved = ("points", "best_weights")

    def __init__(
        self, trainer: Trainer, env: EnvSettings, settings: StageSettings, seed: int
    ) -> None:
        super().__init__(trainer)
        self.points: list[tuple[int, float]] = []
        self.best_weights: dict[str, torch.Tensor] = {}
        self._settings = settings
        self._pool = EnvPool(env, trainer.loss_module.agent.header.spaces.observation)
        self._seeds = [training_reset_seed(seed, "curve", i) for i in range(settings.eval_episodes)]
        trainer.register_op("setup", self.catch_up)
        trainer.register_op("shutdown", self._pool.close)

    def catch_up(self) -> None:
        """Score frame 0 of fine-tuning, or a point that a failing environment cut short."""
        if not self.points and isinstance(self._settings, OnlineSettings):
            self._score()
        self()

    def __call__(self) -> None:
        previous = self.points[-1][0] if self.points else 0
        if self.point_is_due(previous, self._settings.eval_interval):
            self._score()

    def _score(self) -> None:
        trainer, loss = self.trainer, self.trainer.loss_module
        trainer.optimization_stepper.check()
        actor = frozen_copy(loss.policy)
        use_kernels(actor, None)  # as the published policy will act
        policy = Policy(loss.agent.header.spaces, actor, loss.agent.scaler)
        with torch.random.fork_rng(devices=[]):  # an environment may draw from torch's stream
            played = play_in(self._pool, policy, self._seeds)
        score = float(np.mean([episode.total for episode in played]))
        self.points.append((trainer.collected_frames, score))
        since_best = len(self.points) - 1 - int(np.argmax([score for _, score in self.points]))
        if since_best == 0:
            self.best_weights = {name: w.clone() for name, w in loss.weights().items()}
        elif since_best == self._settings.patience and not trainer.finished:
            trainer.stop_early(
                f"Stopped early at step {trainer.collected_frames:,}: the last {since_best} "
                "points of the curve brought no new best."
            )


class Floor(Hook):
    """Ends collection when returns stay low. The stage then publishes the policy it began with."""

    saved = ("below",)

    def __init__(self, trainer: Trainer, settings: FloorSettings) -> None:
        super().__init__(trainer)
        self.below = 0
        self.starting_weights = frozen_copy(trainer.loss_module.agent).state_dict()
        self._settings = settings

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
