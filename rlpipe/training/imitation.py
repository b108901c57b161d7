"""A network that acts as the user's own policy does, for fine-tuning to start from.

It is DAgger (Ross, Gordon and Bagnell, 2011). The network first copies the teacher's episodes. Then
it runs its own, and the teacher says what it would have done in each state, so that the network
also learns to recover from its own errors.
"""

import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.control import ControlPipeline
from rlpipe.config.env import EnvSettings
from rlpipe.control import Readings
from rlpipe.data.dataset import Dataset
from rlpipe.data.recording import SpacedController, record
from rlpipe.plant.controllers.clone import examples, imitation_loss, is_linear, start_as_clone
from rlpipe.plant.log import PlantLog, latest_rows, learning_rows, thinned
from rlpipe.plant.model.descent import descend
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header
from rlpipe.policy.networks import Actor
from rlpipe.policy.policy import Policy
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.training.handoff import fresh_header
from rlpipe.training.metrics import Metrics

ROUNDS = 4
_NOISE = 0.1
_SPREAD = 0.2
"""With which fine-tuning begins to explore."""
_MOST_ROWS, _TRIED_ROWS = 20_000, 200
_BATCH, _RATE = 256, 2e-3
_UPDATES_A_POINT = 50


@dataclass
class Imitation:
    settings: ControlPipeline
    teacher: SpacedController
    env: EnvSettings
    log: Dataset
    progress: Progress
    remembers: bool = False
    """Whether the teacher's action was found to depend on more than the present step."""
    updates: int = 0
    metrics: Metrics = field(default_factory=Metrics)
    _exact: bool = False
    """Whether a linear controller copies the amounts."""

    def learn(self) -> Agent:
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
            taught = self._recorded(Path(scratch), self.teacher, 0)
            agent = self._new_agent(taught)
            self._exact = is_linear(agent, taught, 0)
            if agent.scaler.choices or not self._exact:  # A network would only add noise to that.
                self._fit_in_rounds(agent, PlantLog(taught, latest_rows(taught)), Path(scratch))
        agent.header.steps = self.updates
        return agent

    def _recorded(self, scratch: Path, policy: SpacedController | Policy, number: int) -> Dataset:
        folder, noise = scratch / str(number), _NOISE if number else 0
        episodes, seed = self.settings.imitation.episodes, derive_seed(self.settings.seed, number)
        record(folder, self.env, policy, episodes=episodes, noise=noise, seed=seed)
        return Dataset(folder)

    def _new_agent(self, taught: Dataset) -> Agent:
        typical = self.log if len(self.log.table) else taught
        header = fresh_header(self.settings, "imitation", typical, Header)
        header.learned = ("actor",)
        agent = Agent(header, self.settings.network_factory())
        start_as_clone(agent, taught, 0)
        reward = taught.statistics.reward_mean * header.scaling.reward_scale
        agent.start_values_at(reward / (1 - header.gamma))
        for part in agent.actor.modules():
            if type(part) is Actor:
                part.log_std.data.fill_(math.log(_SPREAD))
        return agent

    def _fit_in_rounds(self, agent: Agent, taught: PlantLog, scratch: Path) -> None:
        shown = taught.decoded(taught.next_frames)
        tried = torch.randperm(taught.size)[:_TRIED_ROWS]
        agrees = torch.isclose(self._asked(taught, tried), shown[tried], atol=1e-4).all(1)
        # Then it cannot be asked about a state that its own steps did not lead to.
        self.remembers = bool(agrees.float().mean() < 0.9)
        lessons = [examples(agent, taught, thinned(taught.rows, _MOST_ROWS))]
        if len(self.log.table) > 2 and not self.remembers:
            lessons.append(self._labelled(agent, PlantLog(self.log, learning_rows(self.log))))
        for number in range(ROUNDS):
            if number and not (self.remembers or self.env.real):
                student = Policy(agent.header.spaces, agent.actor, agent.scaler)
                own = self._recorded(scratch, student, number)
                lessons.append(self._labelled(agent, PlantLog(own, latest_rows(own))))
            self._fit(agent, *map(torch.cat, zip(*lessons, strict=True)))

    def _fit(self, agent: Agent, features: Tensor, actions: Tensor) -> None:
        def loss(_: int) -> Tensor:
            drawn = torch.randint(len(features), (_BATCH,))
            error = imitation_loss(agent, features[drawn], actions[drawn], self._exact)
            self.metrics.add("loss_actor", error.item())
            return error

        steps = -(-self.settings.imitation.steps // ROUNDS)
        for _ in descend(agent.actor.parameters(), loss, steps, _RATE):
            self.updates += 1
            if self.updates % _UPDATES_A_POINT == 0:
                self.metrics.close_point(self.updates)
            self.progress("pretrain", self.updates, ROUNDS * steps, "imitation")

    def _labelled(self, agent: Agent, log: PlantLog) -> tuple[Tensor, Tensor]:
        rows = thinned(log.rows, _MOST_ROWS)
        return examples(agent, log, rows, self._asked(log, rows))

    def _asked(self, log: PlantLog, rows: Tensor) -> Tensor:
        """What the teacher does in these rows, as a table holds it."""
        state, actions = self.teacher.start(np.zeros((1, 0, 0))), []
        for frame in log.frames[rows, None]:
            readings = Readings(frame[:, : log.readings].numpy(), log.decoded(frame).numpy())
            actions.append(self.teacher.step(state, readings).action)
        return torch.tensor(np.concatenate(actions), dtype=torch.float32)
