"""Scoring a policy by whole episodes in a model that sees one step and adds no noise.

It is for logs whose observations hold the whole state, such as a robot's.
"""

from functools import cached_property, partial

import numpy as np
import torch

from rlpipe.config.control import NetworkSettings
from rlpipe.control import Controller
from rlpipe.plant.controllers.clone import fit_clone
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.log import PlantLog
from rlpipe.plant.simulator import Simulator, Trajectories, fit_simulator
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.text import number
from rlpipe.training.compute.plan import threads
from rlpipe.training.handoff import fresh_header
from rlpipe.validation.estimators.base import Estimator
from rlpipe.validation.estimators.view import reached
from rlpipe.validation.evidence import Sample
from rlpipe.validation.limits import excursions, limits_of
from rlpipe.validation.own_controller import controller_of
from rlpipe.validation.rounds import LOG, Contender, Purpose

MEMBERS = 4
MOST_CLONE_GAP = 0.3
ROOM = 0.1
"""The share of its logged range by which a reading may leave it and still count as known."""
_MOST_CASES, _LONGEST = 50, 1_000


class ModelEstimator(Estimator):
    """Cases are the first states of held-out episodes."""

    @cached_property
    def _steps(self) -> int:
        return min(int(self.log.episodes["length"].max()), _LONGEST)

    def logged(self) -> list[float]:
        return [float(rewards.sum()) for rewards in self._logged_rewards()]

    def _logged_rewards(self) -> list[np.typing.NDArray[np.float64]]:
        rewards = self.log.table[:, self.log.layout.reward]
        return [
            rewards[start : start + min(length, self._steps)].astype(float)
            for start, length in self.cases("test", _MOST_CASES)[["start", "length"]].tolist()
        ]

    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        progress("validate", 0, 1)
        with threads(1), torch.random.fork_rng([]):
            run, gap = self._run(policy, purpose), self._clone_gap
        doubts, returns = self.split_doubts(), run.rewards.sum(-1)
        if not abs(gap) <= MOST_CLONE_GAP:
            doubts.append(
                f"a copy of the logging controller earns {number(100 * abs(gap))}% "
                f"{'more' if gap > 0 else 'less'} in the model than in the log (raise "
                "validation.dynamics.steps)"
            )
        if self.log.layout.mask is not None:
            doubts.append("the model does not know which choices are allowed")
        return Sample(
            values=returns.mean(0).tolist(),
            error=float(returns.mean(1).std()),
            diagnostics={"clone_gap": gap},
            doubts=doubts,
            excursions=excursions(
                self.log.spaces, limits_of(self.settings), reached(run, run.frames)
            ),
        )

    @cached_property
    def _simulator(self) -> Simulator:
        torch.manual_seed(derive_seed(self.source, "model"))
        own = self.settings.validation.dynamics
        log = PlantLog(self.log, self.log.rows_of(self.fitted))
        formula = self.settings.data.reward if self.settings.data else None
        return fit_simulator(log, formula, 1, MEMBERS, own.hidden, own.steps)

    @cached_property
    def _clone(self) -> Agent:
        torch.manual_seed(derive_seed(self.source, "clone"))
        own, log = self.settings.validation.dynamics, self._simulator.log
        network = NetworkSettings(hidden=own.hidden, critics=1)
        plain = self.settings.changed(limits={}, history=1, network=network)
        agent = Agent(fresh_header(plain, "bc", self.log, Header))
        fit_clone(agent, log, log.rows, own.steps, noisy=True)
        return agent

    @cached_property
    def _clone_gap(self) -> float:
        """Its return less the log's own, as a share of the log's cost."""
        best, logged = self._simulator.best_reward, self._logged_rewards()
        cloned = (self._run(LOG, "test").rewards - best).sum(-1).mean()
        costs = np.array([(rewards - best).sum() for rewards in logged])
        return float((cloned - costs.mean()) / (np.abs(costs).mean() or 1))

    def _run(self, policy: Contender, purpose: Purpose) -> Trajectories:
        simulator, cases = self._simulator, self.cases(purpose, _MOST_CASES)
        # The cases follow the fitted rows, whose range the model's rollouts are bound by.
        episodes = [np.arange(start, start + n) for start, n in cases[["start", "length"]].tolist()]
        log = PlantLog(self.log, np.concatenate([self.log.rows_of(self.fitted), *episodes]))
        starts = log.size - torch.tensor(cases["length"][::-1].cumsum()[::-1].copy())
        controller: Controller
        if isinstance(policy, str):
            random = np.random.default_rng(derive_seed(self.source, purpose))
            controller = AgentController(
                self._clone, partial(self._clone.actor.explore, random=random)
            )
        else:
            controller = controller_of(policy, self.settings, self.log.spaces)
        with torch.no_grad():
            frames = simulator.on(log).run(
                controller, starts, self._steps, noisy=False, encoded=policy == LOG
            )
            return simulator.scored(frames, torch.tensor(self._steps), ROOM)
