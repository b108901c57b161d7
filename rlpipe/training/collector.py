"""What drives a trainer: frames from the environment, or for pretraining empty ticks."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import OnlineSettings
from rlpipe.envs.copy import Step
from rlpipe.envs.pool import EnvPool
from rlpipe.errors import DivergenceError
from rlpipe.policy.agent import Agent
from rlpipe.seeds import training_reset_seed
from rlpipe.spaces import Floats
from rlpipe.training.replay import OnlineReplay

logger = logging.getLogger(__name__)


class Ticks:
    """Counts pretraining's updates as frames, so that both stages share their hooks."""

    init_random_frames = 0
    _UPDATES = 20

    def __init__(self, eval_interval: int, total: int) -> None:
        self._interval = eval_interval or total
        self._total = total
        self._done = 0

    def __iter__(self) -> Iterator[TensorDictBase]:
        while self._done < self._total:
            to_next_point = self._interval - self._done % self._interval
            count = min(self._UPDATES, to_next_point, self._total - self._done)
            self._done += count
            yield TensorDict(batch_size=[count])

    def shutdown(self) -> None:
        """It holds nothing that needs closing."""

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._done = state["done"]


class Collector:
    """Steps every copy once for each tick, and writes the frames into the replay."""

    init_random_frames = 0

    def __init__(
        self,
        agent: Agent,
        env: EnvSettings,
        settings: OnlineSettings,
        replay: OnlineReplay,
        seed: int,
    ) -> None:
        self.on_episode: list[Callable[[float, int], None]] = []
        """Each is called with a finished episode's return and length."""
        self.replay = replay
        self._agent = agent
        self._action = agent.header.spaces.action
        self._settings = settings
        self._seed = seed
        self._pool = EnvPool(env, agent.header.spaces.observation)
        self._begun = 0
        self._episodes: dict[int, dict[str, Any]] = {}
        """The number, length and return so far of the episode that each copy is in."""
        self._observations: dict[int, Floats] = {}
        self._cuts: list[int] = []

    def __iter__(self) -> Iterator[TensorDictBase]:
        self._restore()
        while left := self._settings.frames - self.replay.size:
            rows = self._tick(range(min(self.replay.copies, left)))
            yield TensorDict._new_unsafe({"row": torch.from_numpy(rows)}, torch.Size([len(rows)]))

    def _tick(self, copies: range) -> Floats:
        layout = self.replay.layout
        rows = np.zeros((len(copies), layout.width), np.float32)
        steps: dict[int, Step] = {}
        while waiting := [copy for copy in copies if copy not in steps]:
            self._begin([copy for copy in waiting if copy not in self._episodes])
            observations = np.stack([self._observations[copy] for copy in waiting])
            actions = self._explore(observations)
            rows[waiting, layout.observation], rows[waiting, layout.action] = observations, actions
            steps |= self._pool.step(dict(zip(waiting, self._action.for_env(actions), strict=True)))
            for restarted in set(waiting) - steps.keys():
                self._abandon(restarted)
        for copy, row in zip(copies, rows, strict=True):
            step, episode = steps[copy], self._episodes[copy]
            row[layout.next_observation] = self._observations[copy] = step.observation
            row[layout.reward], row[layout.terminated] = step.reward, step.terminated
            row[layout.last] = step.done
            episode["length"] += 1
            episode["return"] += step.reward
            if step.done:
                del self._episodes[copy]
                for listener in self.on_episode:
                    listener(episode["return"], episode["length"])
        self.replay.extend(rows)
        return rows

    def _explore(self, observations: Floats) -> Floats:
        # Seeded by the frame, so a tick that failed is repeated with the same actions.
        random = np.random.default_rng([self._seed, self.replay.size])
        shape, scaler = (len(observations), self._action.size), self._agent.scaler
        device = scaler.mean.device
        with torch.inference_mode():
            if self.replay.size < self._settings.random_frames:
                scaled = torch.from_numpy(2 * random.random(shape, np.float32) - 1).to(device)
            else:
                seen = scaler.observation(torch.from_numpy(observations).to(device))
                mean, log_std = self._agent.actor(seen)
                noise = torch.from_numpy(random.standard_normal(shape, np.float32)).to(device)
                scaled = torch.tanh(torch.addcmul(mean, noise, log_std.exp()))
            actions = scaler.raw_action(scaled).cpu().numpy()
        if not np.isfinite(actions).all():
            raise DivergenceError("The policy's action is not finite, and was not applied")
        return actions

    def _begin(self, copies: list[int]) -> None:
        if not copies:
            return
        numbers = {copy: self._begun + place for place, copy in enumerate(copies)}
        firsts = self._pool.reset({copy: self._reset_seed(n) for copy, n in numbers.items()})
        self._begun += len(copies)
        for copy, first in firsts.items():
            self._episodes[copy] = {"number": numbers[copy], "length": 0, "return": 0.0}
            self._observations[copy] = first.observation

    def _reset_seed(self, episode: int) -> int:
        return training_reset_seed(self._seed, episode)

    def _rows_under_way(self, copy: int) -> range:
        rows = range(copy, self.replay.size, self.replay.copies)
        return rows[len(rows) - self._episodes[copy]["length"] :]

    def _abandon(self, copy: int) -> None:
        for row in self._rows_under_way(copy)[-1:]:
            self._cuts.append(row)
            self.replay.cut(row)
        del self._episodes[copy]

    def _restore(self) -> None:
        """Bring each copy back to where a checkpoint left it, by playing its actions again."""
        for copy in sorted(self._episodes.keys() - self._observations.keys()):
            real = self._pool.settings.real
            if real or not self._replays(copy):
                logger.warning(
                    "The episode under way at the checkpoint ends there and a new one begins: %s.",
                    "the environment is a real system"
                    if real
                    else "the same seed and actions did not give the same observations",
                )
                self._abandon(copy)

    def _replays(self, copy: int) -> bool:
        layout = self.replay.layout
        seed = self._reset_seed(self._episodes[copy]["number"])
        observation = self._pool.reset({copy: seed})[copy].observation
        for row in self.replay.rows()[self._rows_under_way(copy)]:
            if not np.array_equal(observation, row[layout.observation]):
                return False
            step = self._pool.step({copy: self._action.for_env(row[layout.action])}).get(copy)
            if not step or step.done or (step.observation != row[layout.next_observation]).any():
                return False
            observation = step.observation
        self._observations[copy] = observation
        return True

    def shutdown(self) -> None:
        self._pool.close()

    def state_dict(self) -> dict[str, Any]:
        """All but the frames, which are saved once each."""
        return {"begun": self._begun, "episodes": self._episodes, "cuts": self._cuts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._begun, self._episodes, self._cuts = state["begun"], state["episodes"], state["cuts"]
        for row in self._cuts:
            self.replay.cut(row)
