"""The hooks that end a stage early."""

from pathlib import Path

from rlpipe.config.hooks import EarlyStoppingSettings
from rlpipe.config.stage import FloorSettings
from rlpipe.policy.agent import Agent, frozen_copy, save_agent
from rlpipe.policy.header import Header
from rlpipe.training.experience.driver import Episode
from rlpipe.training.hooks.base import Hook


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


class EarlyStopping(Hook):
    saved = ("seen", "best", "since_best")

    def __init__(self, settings: EarlyStoppingSettings) -> None:
        self.seen = self.since_best = 0
        self.best: float | None = None
        self._settings = settings

    def post_steps(self) -> None:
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
