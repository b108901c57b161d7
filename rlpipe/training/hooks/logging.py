"""The hooks that fill a stage's metrics."""

import time
from pathlib import Path

from tensordict import TensorDictBase
from torch import Tensor

from rlpipe.config.hooks import LogSettings
from rlpipe.training.experience.driver import Episode
from rlpipe.training.hooks.base import Hook
from rlpipe.training.loss import Loss
from rlpipe.training.metrics import MOST_POINTS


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


class Log(Hook):
    """The `log` hook."""

    saved = ("episodes",)

    def __init__(self, settings: LogSettings, loss: Loss) -> None:
        self.episodes = 0
        self._settings, self._scaler, self._online = settings, loss.agent.scaler, loss.job.online
        self._began = self._ended = self._updating = 0.0
        self._frames = 0

    def episode_end(self, episode: Episode) -> None:
        self.episodes += 1

    def pre_steps_log(self, frames: TensorDictBase) -> None:
        if "action" in frames:
            action = frames["action"].to(self._scaler.mean.device)
            counted = self._scaler.action(action) if self._scaler.choices else action
            self._add(frames["next", "reward"], counted)

    def process_optim_batch(self, batch: TensorDictBase) -> None:
        if self._online:
            return
        scaler, action = self._scaler, batch["action"]
        rewards = batch["reward"] / scaler.reward_scale
        if scaler.moves:
            self._add(rewards, action * scaler.move_scale, "move")
        else:
            self._add(rewards, action if scaler.choices else scaler.raw_action(action))

    def _add(self, rewards: Tensor, actions: Tensor, name: str = "action") -> None:
        metrics = self.trainer.metrics
        if self._settings.rewards:
            metrics.add("reward_mean", float(rewards.sum()), len(rewards))
        if self._settings.actions:
            for index, total in enumerate(actions.sum(0).tolist()):
                metrics.add(f"{name}_{index}", total, len(actions))

    def setup(self) -> None:
        self._ended, self._updating = time.perf_counter(), 0.0
        self._frames = self.trainer.collected_frames

    def pre_optim_steps(self) -> None:
        self._began = time.perf_counter()

    def post_epoch(self) -> None:
        self._updating += time.perf_counter() - self._began

    def post_updates(self) -> None:
        trainer, metrics = self.trainer, self.trainer.metrics
        if self._settings.timings:
            steps = trainer.collected_frames - self._frames
            seconds = time.perf_counter() - self._ended
            metrics.add("seconds_updating", self._updating, steps)
            metrics.add("seconds_elsewhere", seconds - self._updating, steps)
            self.setup()
        if self._settings.counters:
            metrics.set("updates", trainer.optimization_stepper.updates)
            if self._online:
                metrics.set("frames", trainer.collected_frames)
                metrics.set("episodes", self.episodes)
