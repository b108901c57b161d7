"""The hooks that a stage has without listing them, besides its curve."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from rlpipe.config.stage import FloorSettings
from rlpipe.policy.agent import Agent, frozen_copy, save_agent
from rlpipe.policy.header import Header
from rlpipe.training.experience.driver import Episode
from rlpipe.training.loss import Loss
from rlpipe.training.metrics import MOST_POINTS
from rlpipe.training.trainer import Hook, Trainer

_COLLAPSE, _POOR_QUANTILE = 0.1, 0.1


class Logbook(Hook):
    """Closes the metrics' points, and warns once of values that no rewards could add up to."""

    saved = ("previous", "largest_reward", "warned")

    def __init__(self, largest_reward: float, least_interval: int = 100) -> None:
        self.previous = 0
        self.largest_reward = largest_reward
        self.warned = False
        self._least_interval = least_interval

    def episode_end(self, episode: Episode) -> None:
        self.trainer.metrics.add("collected_return", episode.total)
        self.trainer.metrics.add("collected_length", episode.length)
        self.largest_reward = max(self.largest_reward, abs(episode.total) / episode.length)

    def post_steps(self) -> None:
        trainer, loss = self.trainer, self.trainer.loss_module
        interval = max(self._least_interval, trainer.total_frames // MOST_POINTS)
        if not self.point_is_due(self.previous, interval):
            return
        self.previous = trainer.collected_frames
        trainer.optimization_stepper.read()
        trainer.metrics.close_point(self.previous)
        if isinstance(loss, Loss) and (values := trainer.metrics.points.get("q")):
            if loss.agent.scaler.penalises:  # penalties have no bound
                return
            most = self.largest_reward / (1 - loss.agent.header.gamma)
            q = values[-1][1] / loss.agent.scaler.reward_scale
            if abs(q) > 3 * most > 0 and not self.warned:
                self.warned = True
                trainer.warnings.append(
                    f"At step {self.previous:,} the critics' mean value is {q:.4g}, where the "
                    f"rewards allow at most ±{most:.4g}. They are diverging: lower "
                    "`learning_rate`, or turn `network.layer_norm` on."
                )

    def publish(self, out: Path) -> None:
        self.trainer.metrics.write_csv(out / "metrics.csv")


class NothingToLearn(Hook):
    """Ends the stage before it begins."""

    def register(self, trainer: Trainer, name: str) -> None:
        trainer.stopped_early = True


class Floor(Hook):
    """Ends collection when returns stay low. The policy is then the one that it began with."""

    saved = ("below",)

    def __init__(self, settings: FloorSettings, header: Header, agent: Agent) -> None:
        self.below = 0
        self._start = header, frozen_copy(agent).state_dict()
        self._settings = settings

    @property
    def breached(self) -> bool:
        return self.below >= self._settings.episodes

    def episode_end(self, episode: Episode) -> None:
        if not self.breached:
            self.below = self.below + 1 if episode.total < self._settings.min_return else 0

    def post_steps(self) -> None:
        if self.breached:
            self.trainer.stop_early(
                f"Stopped at frame {self.trainer.collected_frames:,}: {self.below} collected "
                f"episodes in a row returned less than the floor of {self._settings.min_return:g}. "
                "The policy is the one that fine-tuning started from."
            )

    def save_policy(self, path: Path) -> bool:
        if self.breached:
            save_agent(path, *self._start)
        return self.breached


class CollapseCheck(Hook):
    """Hands on the weights of the curve's best point, where its last is far below that.

    The loss is measured against the way up from a poor return, so the reward's offset is no matter.
    """

    def __init__(self, logged_returns: ArrayLike, searches: bool = False) -> None:
        """A stage that `searches` tries several policies in its second half, and keeps the best."""
        self._searches = searches
        self._poor = float(np.quantile(np.asarray(logged_returns), _POOR_QUANTILE))

    def save_policy(self, path: Path) -> bool:
        trainer, curve = self.trainer, self.trainer.module("curve")
        if not trainer.finished:
            return False
        scores = [score for _, score in curve.points]
        step, best = max(curve.points, key=lambda point: point[1])
        if self._searches and 2 * step > trainer.total_frames:
            trainer.loss_module.save(path, curve.best_weights, step)
            return True
        if best - scores[-1] <= _COLLAPSE * (best - min(self._poor, *scores)):
            return False
        trainer.loss_module.save(path, curve.best_weights, step)
        trainer.warnings.append(
            f"The return dropped from {best:.4g} at step {step:,} to {scores[-1]:.4g} at the end, "
            f"so the policy is that of step {step:,}. A lower `learning_rate` or another "
            "`algorithm` may train more steadily."
        )
        return True
