"""Scoring a policy by playing whole episodes in networks that were fitted to the log.

It is for logs whose observations hold the whole state, such as a robot's.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.control import EpisodicPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.envs.code import network_factory
from rlpipe.policy.header import Header
from rlpipe.policy.policy import load_policy
from rlpipe.policy.scaler import Scaler
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.spaces.specs import Floats
from rlpipe.training.compute.plan import threads
from rlpipe.training.handoff import fresh_header
from rlpipe.validation.estimators.base import Estimator
from rlpipe.validation.estimators.world import MEMBERS, Steps, World
from rlpipe.validation.evidence import Sample
from rlpipe.validation.formatting import number
from rlpipe.validation.limits import excursions, limits_of
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.rounds import LOG, Player, Purpose

MOST_CLONE_GAP = 0.3
_MOST_ROWS, _MOST_CASES, _LONGEST = 500_000, 50, 1_000


class Dynamics(Estimator):
    """Cases are the first states of held-out episodes."""

    def __init__(
        self, settings: EpisodicPipeline, log: Dataset, simulator: Path | None, source: str
    ) -> None:
        super().__init__(settings, log, simulator, source)
        plain = settings.model_copy(update={"limits": {}, "history": 1})
        self._scaler = Scaler(fresh_header(plain, "dynamics", log, Header))
        self._steps = min(int(log.episodes["length"].max()), _LONGEST)
        self._world: World | None = None

    def logged(self) -> list[float]:
        rewards = self.log.table[:, self.log.layout.reward]
        return [
            float(rewards[start : start + min(length, self._steps)].sum())
            for start, length in self.cases("test", _MOST_CASES)[["start", "length"]].tolist()
        ]

    def score(
        self, policy: Player, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        with threads(1), torch.random.fork_rng([]):
            if self._world is None:
                self._world = self._fit(progress)
                self._cloned = float(self._play(self._world, LOG, "test")[0].mean())
            returns, readings = self._play(self._world, policy, purpose)
        cloned, logged = self._cloned, float(np.mean(self.logged()))
        gap = (cloned - logged) / (float(np.mean(np.abs(self.logged()))) or 1)
        doubts = self.split_doubts()
        if not abs(gap) <= MOST_CLONE_GAP:
            doubts.append(
                f"a copy of the logging controller earns {number(cloned)} in the model, where the "
                f"log has {number(logged)} (raise validation.dynamics.steps)"
            )
        if self.log.layout.mask is not None:
            doubts.append("the model does not know which choices are allowed")
        return Sample(
            values=returns.mean(0).tolist(),
            error=float(returns.mean(1).std()),
            diagnostics={"clone_gap": gap},
            doubts=doubts,
            excursions=excursions(self.log.spaces, limits_of(self.settings), readings.numpy()),
        )

    def _fit(self, progress: Progress) -> World:
        torch.manual_seed(derive_seed(self.source, "world"))
        layout, settings = self.log.layout, self.settings.validation.dynamics
        table = torch.tensor(self.log.table[self.some_rows(self.fitted, _MOST_ROWS, "world")])
        state = self._state(table[:, layout.observation])
        following = self._state(table[:, layout.next_observation])
        outcome = torch.cat([following - state, table[:, [layout.reward]]], 1)
        action = self._scaler.action(table[:, layout.action])
        log = Steps(state, action, outcome, table[:, layout.terminated])
        return World(log, settings.hidden, discrete=bool(self._scaler.choices)).fit(
            log, settings.steps, lambda step: progress("validate", step, settings.steps)
        )

    def _state(self, observation: Tensor) -> Tensor:
        return (observation - self._scaler.mean) / self._scaler.std

    def _play(self, world: World, policy: Player, purpose: Purpose) -> tuple[Tensor, Tensor]:
        """Each member's return in each case, and the readings, which are NaN after an end.

        Nothing is known outside the logged range, so a play that leaves it earns from there
        the log's lowest reward, or nothing if that is less.
        """
        torch.manual_seed(derive_seed(self.source, purpose))
        log, facts = self.log, self.log.statistics
        first = log.table[self.cases(purpose, _MOST_CASES)["start"]]
        state = self._state(torch.tensor(first[:, log.layout.observation])).expand(MEMBERS, -1, -1)
        act = self._actor(world, policy, np.tile(first[:, log.layout.action], (MEMBERS, 1)))
        worst = min(facts.reward_min, 0)
        alive, returns, readings = torch.ones(state.shape[:2]), torch.zeros(state.shape[:2]), []
        for step in range(self._steps):
            action = torch.unflatten(act(state.flatten(0, 1)), 0, state.shape[:2])
            free, reward, ending = world.step(state, action)
            returns += alive * reward.clamp(facts.reward_min, facts.reward_max)
            raw = free * self._scaler.std + self._scaler.mean
            readings.append(raw.where(alive[..., None] > 0.5, torch.nan))
            state = free.clamp(*world.known)
            left = (state != free).any(-1).float()
            returns += alive * left * worst * (self._steps - step - 1)
            alive = alive * (1 - left) * (1 - ending)
            if alive.max() < 1e-3:
                break
        return returns, torch.stack(readings)

    def _actor(self, world: World, policy: Player, positions: Floats) -> Callable[[Tensor], Tensor]:
        """From states to actions, both as the networks see them."""
        if not isinstance(policy, Path | OwnController):
            return world.act
        scaler, spec, plays = self._scaler, self.log.spaces.action, len(positions)
        if isinstance(policy, OwnController):
            started = list(map(policy.start, positions))
        else:
            loaded = load_policy(policy, factory=network_factory(self.settings.network))
            memory = loaded.blank_state(plays) if loaded.history else None

        def act(state: Tensor) -> Tensor:
            nonlocal memory
            seen = (state * scaler.std + scaler.mean).numpy()
            if isinstance(policy, OwnController):
                raw = np.stack([each(row) for each, row in zip(started, seen, strict=True)])
            elif memory is None:
                raw = loaded.on_windows(seen)
            else:
                told = (
                    positions
                    if loaded.history and loaded.history.moves and not memory.any()
                    else None
                )
                actions, memory, _ = loaded.step(seen, memory, told)
                raw = actions.reshape(plays, -1) - spec.start
            return scaler.action(torch.tensor(raw, dtype=torch.float32))

        return act
