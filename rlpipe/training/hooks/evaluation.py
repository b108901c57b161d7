"""Scoring the policy along the way: the learning curve, and the `validation_reward` hook."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import FinetuneStage, StageSettings
from rlpipe.control import run_loop
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.rollout import Episodes
from rlpipe.errors import InputError
from rlpipe.policy.agent import frozen_copy, same_weights
from rlpipe.policy.header import Header
from rlpipe.policy.network_controller import NetworkController
from rlpipe.policy.policy import Policy
from rlpipe.seeds import training_reset_seed
from rlpipe.store.artifact import BEST_POLICY_FILE
from rlpipe.training.compute.plan import use_kernels
from rlpipe.training.loss import Loss
from rlpipe.training.trainer import Hook

Measure = Callable[[int], dict[str, float]]
"""Given the step, the present policy's mean `return`, and whatever else is measured."""


class _Exploring:
    """An actor that acts as the learner would collect."""

    def __init__(self, loss: Loss, seed: int, frames: int) -> None:
        self._loss, self._frames = loss, frames
        self._random = np.random.default_rng([seed, frames])

    def act(self, features: Tensor) -> Tensor:
        return self._loss.explore(features, self._random, self._frames)


class EpisodeMeasure:
    """A `Measure` that runs the same episodes each time, in environments of its own."""

    def __init__(
        self,
        loss: Loss,
        episodes: int,
        seed: tuple[int] | tuple[int, str],
        info: Sequence[str] = (),
        exploring: bool = False,
        env: EnvSettings | None = None,
    ) -> None:
        env = env or loss.job.env
        assert env is not None
        self._loss, self._seed, self._info, self._exploring = loss, seed[0], info, exploring
        self._seeds = [training_reset_seed(*seed, episode) for episode in range(episodes)]
        self.pool = EnvPool(env, loss.agent.header.spaces.observation, info)

    def _policy(self, frames: int) -> Policy:
        agent = self._loss.agent
        if self._exploring:
            return Policy(
                agent.header.spaces, _Exploring(self._loss, self._seed, frames), agent.scaler
            )
        actor = frozen_copy(self._loss.policy)
        use_kernels(actor, None)  # as the published policy will act
        return Policy(agent.header.spaces, actor, agent.scaler)

    def __call__(self, frames: int) -> dict[str, float]:
        policy = self._policy(frames)
        run_loop(NetworkController(policy), run := Episodes(self.pool, policy.spaces, self._seeds))
        values: dict[str, list[float]] = {
            "return": [episode.total for episode in run.results],
            "length": [episode.length for episode in run.results],
        }
        for key in self._info:
            values[key] = [each.info[key] for each in run.results if key in each.info]
            if not values[key]:
                raise InputError(f"hooks: no step of {self.pool.settings.label} had `{key}`.")
        return {name: float(np.mean(each)) for name, each in values.items()}


class CurveMeasure(EpisodeMeasure):
    """Under the guard the policy often stays as it was, and its episodes are not run again."""

    _scored: tuple[Header, Any, dict[str, float]] | None = None

    def __call__(self, frames: int) -> dict[str, float]:
        header, scored = self._loss.agent.header, self._scored
        actor: Any = self._loss.policy
        if not (scored and scored[0] is header and same_weights(scored[1], actor)):
            self._scored = scored = header, frozen_copy(actor), super().__call__(frames)
        return scored[2]


class Evaluation(Hook):
    """Measures at intervals, and logs each value as `<label>_<name>`."""

    saved: ClassVar[tuple[str, ...]] = ("previous",)

    def __init__(self, measure: Measure, interval: int, at_start: bool, label: str) -> None:
        self.previous = None if at_start else 0
        self._measure, self._interval, self._label = measure, interval, label

    def post_steps(self) -> None:
        if self.previous is None or self.point_is_due(self.previous, self._interval):
            frames = self.trainer.collected_frames
            self.trainer.optimization_stepper.check()
            with torch.random.fork_rng(devices=[]):  # an environment may draw from torch's stream
                self._record(frames, self._measure(frames))
            self.previous = frames

    def setup(self) -> None:
        """Measure at the start, or where a failing environment cut a round short."""
        self.post_steps()

    def shutdown(self) -> None:
        if isinstance(self._measure, EpisodeMeasure):
            self._measure.pool.close()

    def _record(self, frames: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.trainer.metrics.record(frames, f"{self._label}_{name}", value)


class Curve(Evaluation):
    """The stage's learning curve. It keeps the best policy, and stops when `patience` runs out."""

    saved = ("points", "best_weights")

    def __init__(self, settings: StageSettings, measure: Measure) -> None:
        super().__init__(measure, settings.eval_interval, isinstance(settings, FinetuneStage), "")
        self.points: list[tuple[int, float]] = []
        self.best_weights: dict[str, Tensor] = {}
        self._patience = settings.patience

    def setup(self) -> None:
        self.previous = self.points[-1][0] if self.points else self.previous
        super().setup()

    def _record(self, frames: int, values: dict[str, float]) -> None:
        trainer = self.trainer
        self.points.append((frames, values["return"]))
        since_best = len(self.points) - 1 - int(np.argmax([score for _, score in self.points]))
        if since_best == 0:
            self.best_weights = {n: w.clone() for n, w in trainer.loss_module.weights().items()}
        elif since_best == self._patience and not trainer.finished:
            trainer.stop_early(
                f"Stopped early at step {frames:,}: the last {since_best} points of the curve "
                "brought no new best."
            )

    def publish(self, out: Path) -> None:
        if self.points:
            best_step, _ = max(self.points, key=lambda point: point[1])
            self.trainer.loss_module.save(out / BEST_POLICY_FILE, self.best_weights, best_step)
