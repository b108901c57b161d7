"""Collecting frames from the environment."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import OffPolicySettings, OnlineSettings
from rlpipe.envs.pool import EnvPool
from rlpipe.envs.worker import Step
from rlpipe.errors import DivergenceError, InputError
from rlpipe.seeds import training_reset_seed
from rlpipe.spaces.specs import Floats
from rlpipe.training.experience import frames
from rlpipe.training.experience.driver import Driver, Episode, Learner
from rlpipe.training.experience.replay import OnlineReplay, penalties
from rlpipe.training.schedules import Standing

logger = logging.getLogger(__name__)


class Collector(Driver):
    """Steps every copy once for each tick, and writes the frames into the replay."""

    def __init__(
        self,
        loss: Learner,
        env: EnvSettings,
        settings: OnlineSettings,
        replay: OnlineReplay,
        seed: int,
    ) -> None:
        self.replay = replay
        self._loss = loss
        self._spaces = loss.agent.header.spaces
        self._action = self._spaces.action
        self._frames = settings.frames
        self._random_frames, self._background = 0, False
        self._off_policy = isinstance(settings, OffPolicySettings)
        if isinstance(settings, OffPolicySettings):
            self._random_frames, self._background = settings.random_frames, settings.background
        if self._background:
            env = env.model_copy(update={"subprocesses": True})
        self._seed = seed
        self._pool = EnvPool(env, self._spaces.observation)
        self._infos: list[dict[str, float]] = []
        self.begun = 0
        """Episodes so far, which is the next one's number."""
        self._episodes: dict[int, dict[str, Any]] = {}
        """The number, length and return so far of the episode that each copy is in."""
        self._latest: dict[int, Step] = {}
        self._cuts: list[int] = []
        self.standing = Standing()

    def __iter__(self) -> Iterator[TensorDictBase]:
        self._restore()
        ahead = None
        while self.replay.size < self._frames:
            rows = self._finish(self._start() if ahead is None else ahead)
            # In the background, the next steps run while the trainer updates on these.
            ahead = self._start() if self._background and self.replay.size < self._frames else None
            yield TensorDict._new_unsafe({"row": torch.from_numpy(rows)}, torch.Size([len(rows)]))

    def keep_info(self) -> None:
        self._pool.info_keys = None

    def named(self, tick: TensorDictBase) -> TensorDictBase:
        rows, layout = tick["row"], self.replay.layout
        keys = dict.fromkeys(key for info in self._infos for key in info)
        after = {
            "observation": self.replay.filled(rows[:, layout.next_stored]),
            "reward": rows[:, layout.reward, None],
            "terminated": rows[:, layout.terminated, None] > 0,
            "done": rows[:, layout.last, None] > 0,
            "info": {k: torch.tensor([[i.get(k, np.nan)] for i in self._infos]) for k in keys},
        }
        named = {
            "observation": self.replay.filled(rows[:, layout.stored]),
            "action": rows[:, layout.action],
        }
        return TensorDict({**named, "next": after}, tick.shape)

    def _start(self) -> Floats:
        """Set a tick's steps going. Its rows hold the observations and actions so far."""
        count = min(self.replay.copies, self._frames - self.replay.size)
        rows = np.zeros((count, self.replay.notes.width), np.float32)
        self._ask(list(range(count)), rows)
        return rows

    def _ask(self, copies: list[int], rows: Floats) -> None:
        layout, notes = self.replay.layout, self.replay.notes
        self._begin([copy for copy in copies if copy not in self._episodes])
        latest = [self._latest[copy] for copy in copies]
        rows[copies, layout.stored] = [self.replay.stored(step.observation) for step in latest]
        masks = None
        if layout.mask:
            rows[copies, layout.mask] = masks = np.stack([self._allowed(step) for step in latest])
        if notes.stood:
            rows[copies, notes.stood] = [self._stood(step) for step in latest]
        asked, actions = self._explore(self.replay.seen(rows, copies), masks)
        rows[copies, layout.action] = actions
        if notes.asked:
            rows[copies, notes.asked] = asked
        self._pool.ask(
            "step", {copy: self._action.for_env(rows[copy, layout.action]) for copy in copies}
        )

    def _finish(self, rows: Floats) -> Floats:
        layout, scaler, copies = self.replay.layout, self._loss.agent.scaler, range(len(rows))
        steps = self._pool.answers(copies)
        while restarted := [copy for copy in copies if copy not in steps]:
            for copy in restarted:
                self._abandon(copy)
            self._ask(restarted, rows)
            steps |= self._pool.answers(restarted)
        self.ended = ended = []
        self._infos = [steps[copy].info or {} for copy in copies]
        for copy, row in enumerate(rows):
            step, episode = steps[copy], self._episodes[copy]
            self._latest[copy] = step
            applied = step.applied(self._action, asked := row[layout.action])
            if applied is not asked:
                self._override(rows, copy, applied)
            row[layout.next_stored] = self.replay.stored(step.observation)
            row[layout.reward], row[layout.terminated] = step.reward, step.terminated
            row[layout.last] = step.done
            if layout.next_mask:
                row[layout.next_mask] = self._allowed(step)
            episode["length"] += 1
            episode["return"] += step.reward
            if scaler.penalises:
                cost = float(penalties(scaler, step.observation[None])[0])
                episode["penalty"] = episode.get("penalty", 0.0) + cost
            if step.done:
                del self._episodes[copy]
                start = self.replay.size - (episode["length"] - 1) * self.replay.copies
                if log := self._loss.job.dataset:
                    self.standing.add(log, episode["return"], episode["length"], step.terminated)
                penalty = episode.get("penalty", 0.0)
                facts = episode["return"], episode["length"], copy, start, penalty
                ended.append(Episode(*facts, self._seed_of(episode)))
        self._keep(rows)
        return rows

    def _override(self, rows: Floats, copy: int, applied: Floats) -> None:
        """An on-policy learner keeps its own draw, since its gradient holds for no other action."""
        self.overrides += 1
        rows[copy, self.replay.layout.action] = applied
        if self.replay.notes.asked and self._off_policy:
            seen = self.replay.seen(rows, [copy])
            scaled = self._loss.agent.scaler.action(seen.new_tensor(applied[None]), seen)
            rows[copy, self.replay.notes.asked] = scaled[0].cpu().numpy()

    def _keep(self, rows: Floats) -> None:
        self.replay.extend(rows)
        agent = self._loss.agent
        # What a true environment showed is known ground, where the clone need not take over.
        if (history := agent.header.history) and history.feedback and self._loss.job.pipeline.env:
            agent.scaler.history = history.widened(rows[:, self.replay.layout.observation])
            agent.header = agent.header.model_copy(update={"history": agent.scaler.history})

    def _allowed(self, step: Step) -> Floats:
        allowed = self._spaces.allowed(step.observation, step.mask)
        if allowed.any():
            return allowed
        if not step.done:
            raise InputError(
                f"{self._pool.settings.label} allows no action, though its episode has not ended."
            )
        return np.ones_like(allowed)

    def _stood(self, step: Step) -> Floats:
        """Where the actuator stands after a reset, as a window holds it."""
        scaler = self._loss.agent.scaler
        if step.position is None or not step.first:
            return scaler.rest.cpu().numpy()
        told = torch.from_numpy(self._action.from_env(step.position))
        return scaler.as_position(told).numpy()

    def _explore(self, seen: torch.Tensor, masks: Floats | None) -> tuple[Floats, Floats]:
        """The network's actions, and those to apply."""
        # Seeded by the frame, so a tick that failed is repeated with the same actions.
        count, agent = self.replay.size, self._loss.agent
        random, scaler = np.random.default_rng([self._seed, count]), agent.scaler
        with torch.inference_mode():
            mask = None if masks is None else torch.from_numpy(masks).to(seen.device)
            state = scaler.observation(seen, mask)
            if count < self._random_frames:
                scaled = agent.actor.at_random(state, random)
            else:
                scaled = self._loss.explore(state, random, count)
            actions = scaler.raw_action(scaled, seen).cpu().numpy()
        if not np.isfinite(actions).all():
            raise DivergenceError("The policy's action is not finite, and was not applied")
        return scaled.cpu().numpy(), actions

    def _begin(self, copies: list[int]) -> None:
        if not copies:
            return
        episodes: dict[int, dict[str, Any]] = {}
        for number, copy in enumerate(copies, self.begun):
            episodes[copy] = {"number": number, "length": 0, "return": 0.0}
            if (seed := self._loss.repeated_seed(number)) is not None:
                episodes[copy]["seed"] = seed
        self._latest |= self._pool.reset({c: self._seed_of(each) for c, each in episodes.items()})
        self.begun += len(copies)
        self._episodes |= episodes

    def _seed_of(self, episode: dict[str, Any]) -> int:
        seed: int = episode.get("seed", training_reset_seed(self._seed, episode["number"]))
        return seed

    def _rows_under_way(self, copy: int) -> range:
        rows = range(copy, self.replay.size, self.replay.copies)
        return rows[len(rows) - self._episodes[copy]["length"] :]

    def _abandon(self, copy: int) -> None:
        for row in self._rows_under_way(copy)[-1:]:
            self._cuts.append(row)
            self.replay.cut(row)
        del self._episodes[copy]

    def _restore(self) -> None:
        """Bring each copy back to where a checkpoint left it, by replaying its actions."""
        for copy in sorted(self._episodes.keys() - self._latest.keys()):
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
        layout, stored = self.replay.layout, self.replay.stored
        seed = self._seed_of(self._episodes[copy])
        latest = self._pool.reset({copy: seed})[copy]
        for row in self.replay.rows()[self._rows_under_way(copy)]:
            if not np.array_equal(stored(latest.observation), row[layout.stored]):
                return False
            step = self._pool.step({copy: self._action.for_env(row[layout.action])}).get(copy)
            if not step or step.done or (stored(step.observation) != row[layout.next_stored]).any():
                return False
            latest = step
        self._latest[copy] = latest
        return True

    def frames_since(self, step: int) -> bytes:
        return frames.encode(self.replay.rows(step), self.replay.layout, self.replay.images)

    def take_back(self, chunk: bytes) -> None:
        self._keep(frames.decode(chunk, self.replay.images).reshape(-1, self.replay.notes.width))

    def write_frames(self, folder: Path) -> None:
        replay = self.replay
        frames.write_frames(folder, self._spaces, replay.rows(), replay.copies, replay.images)

    def shutdown(self) -> None:
        self._pool.close()

    def state_dict(self) -> dict[str, Any]:
        """All but the frames, which are saved once each."""
        state = {"begun": self.begun, "episodes": self._episodes, "cuts": self._cuts}
        state |= {"standing": vars(self.standing), "overrides": self.overrides}
        return state | {"drawn": self.replay.drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.begun, self._episodes, self._cuts = state["begun"], state["episodes"], state["cuts"]
        self.overrides, self.replay.drawn = state["overrides"], state["drawn"]
        vars(self.standing).update(state["standing"])
        for row in self._cuts:
            self.replay.cut(row)
