"""Scoring a policy from the log alone, and saying when that score cannot be trusted."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.network import NetworkSettings
from rlpipe.data.dataset import Dataset
from rlpipe.envs.code import network_factory
from rlpipe.envs.rollout import Acts
from rlpipe.policy.header import Header, Scaling
from rlpipe.policy.policy import load_policy
from rlpipe.policy.scaler import Scaler
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.spaces import Floats
from rlpipe.training.compute.plan import make_plan
from rlpipe.training.experience.batch import BatchBuilder
from rlpipe.training.experience.replay import LogReplay
from rlpipe.validation import fqe
from rlpipe.validation.evidence import Method, Sample
from rlpipe.validation.formatting import number, percent
from rlpipe.validation.trial import Purpose

MOST_GAP = 0.15
MOST_DRIFT = 0.1
MOST_SPREAD = 0.3
MOST_STATES = 2_000
_NEIGHBOURS, _QUERIES, _REFERENCES = 10, 500, 20_000


class _Inputs(Scaler):
    """What the critics see. It goes by the log, so every policy is fitted in the same units."""

    def __init__(self, log: Dataset, network: NetworkSettings, gamma: float) -> None:
        facts = log.statistics
        scaling = Scaling.fit(facts.observation_mean, facts.observation_std, 0, 1)
        super().__init__(
            Header(
                algorithm="fqe", spaces=log.spaces, network=network, scaling=scaling, gamma=gamma
            )
        )
        self._spec = log.spaces.action
        self._masked = log.layout.mask is not None

    def act(self, policy: Acts, state: Tensor) -> Tensor:
        raw, mask = state.tensor_split([len(self.mean)], dim=1)
        observation = (raw * self.std + self.mean).numpy()
        actions = policy(observation, mask.numpy()) if self._masked else policy(observation)
        columns = torch.tensor(actions, dtype=torch.float32).reshape(len(state), -1)
        return self.action(columns - self._spec.start)


class Estimates:
    """Cases are the first states of held-out episodes, and each round fits critics of its own."""

    method: Method = "fqe"
    scenarios: Sequence[str] = ()

    def __init__(self, log: Dataset, settings: EpisodicPipeline, source: str) -> None:
        self._log, self._source = log, source
        self._factory = network_factory(settings.network)
        self._gamma, self._settings = settings.gamma, settings.validation.fqe
        held_out = log.held_out(settings.validation.holdout)
        self._holdout = settings.validation.holdout if 0 < held_out.mean() < 1 else 0.0
        self._fitted = ~log.held_out(self._holdout)
        self._tested = held_out if self._holdout else self._fitted
        self._network = NetworkSettings(hidden=self._settings.hidden, critics=fqe.CRITICS)
        self._inputs = _Inputs(log, self._network, self._gamma)
        self._plan = make_plan(
            settings.runtime.model_copy(update={"device": "cpu"}),
            self._network,
            rows=self._settings.batch_size,
            updates=self._settings.steps,
        )

    def logged(self) -> list[float]:
        rewards = self._log.table[:, self._log.layout.reward]
        return [
            float(rewards[start : start + length] @ self._gamma ** np.arange(length))
            for start, length in self._cases("test")[["start", "length"]].tolist()
        ]

    def score(
        self, policy: Path, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        return self.estimate(load_policy(policy, factory=self._factory), purpose, progress)

    def estimate(self, policy: Acts, purpose: Purpose, progress: Progress) -> Sample:
        log, steps, seed = self._log, self._settings.steps, derive_seed(self._source, purpose)
        replay = LogReplay(
            log,
            BatchBuilder(log.layout, self._inputs, self._gamma, n_step=1),
            batch_size=self._settings.batch_size,
            seed=seed,
            device=torch.device("cpu"),
            holdout=self._holdout,
        )
        with self._plan.applied(seed):
            result = fqe.fit(
                replay.sample,
                partial(self._inputs.act, policy),
                self._split(log.table[self._cases(purpose)["start"]])[0],
                fqe.Values.of(log, self._gamma),
                self._network,
                steps,
                lambda step: progress("validate", step, steps),
            )
        diagnostics = {
            "gap": result.gap,
            "drift": result.drift,
            "spread": result.spread,
            **self._strays(policy, np.random.default_rng(seed)),
            "beyond_log": self._beyond_log(),
        }
        return Sample(
            values=result.values.mean(0).tolist(),
            error=float(result.values.mean(1).std()),
            diagnostics=diagnostics,
            doubts=self._doubts(diagnostics),
        )

    def _cases(self, purpose: Purpose) -> NDArray[np.void]:
        episodes = self._log.episodes[self._fitted if purpose == "selection" else self._tested]
        return episodes[np.argsort(episodes["key"], kind="stable")[:MOST_STATES]]

    def _rows(self, episodes: NDArray[np.bool_], most: int, random: np.random.Generator) -> Floats:
        rows = self._log.rows_of(episodes)
        if len(rows) > most:
            rows = np.sort(random.choice(rows, most, replace=False))
        return self._log.table[rows]

    def _split(self, rows: Floats) -> tuple[Tensor, Tensor]:
        """Observations and actions, as the critics see them."""
        table, layout = torch.tensor(rows), self._log.layout
        observations, actions = table[:, layout.observation], table[:, layout.action]
        mask = layout.mask and table[:, layout.mask]
        return self._inputs.observation(observations, mask), self._inputs.action(actions)

    def _strays(self, policy: Acts, random: np.random.Generator) -> dict[str, float]:
        """The distance from an action to the nearest that was logged in similar states."""
        states, taken = self._split(self._rows(self._tested, _QUERIES, random))
        known, logged = self._split(self._rows(self._fitted, _REFERENCES, random))
        distances = torch.cdist(states, known)
        # States that are exactly as near as the last neighbour are neighbours too.
        reach = distances.kthvalue(min(_NEIGHBOURS, len(known)), keepdim=True).values
        discrete = self._log.spaces.action.kind == "discrete"
        farthest = math.sqrt(2 if discrete else 4 * logged.shape[1])

        def stray(actions: Tensor) -> float:
            apart = torch.cdist(actions, logged).masked_fill_(distances > reach, math.inf)
            return float(apart.min(1).values.mean()) / farthest

        return {"stray": stray(self._inputs.act(policy, states)), "log_stray": stray(taken)}

    def _beyond_log(self) -> float:
        """The share of the discount's weight that falls after the log's episodes were cut off."""
        cases = self._cases("test")
        ended = self._log.table[cases["start"] + cases["length"] - 1, self._log.layout.terminated]
        return float(np.mean((1 - ended) * self._gamma ** cases["length"]))

    def _doubts(self, diagnostics: dict[str, float]) -> list[str]:
        doubts = []
        if not self._holdout:
            doubts.append(
                f"validation.holdout does not split the log's {len(self._tested):,} episode(s) in "
                "two (log more episodes, or change it)"
            )
        if diagnostics["stray"] > 2 * diagnostics["log_stray"] + 0.1:
            doubts.append(
                f"the actions lie {percent(diagnostics['stray'])} of their range from those logged "
                f"in similar states, where the log's own lie {percent(diagnostics['log_stray'])}"
            )
        if not (diagnostics["gap"] <= MOST_GAP and diagnostics["drift"] <= MOST_DRIFT):
            steps = number(self._settings.steps)
            doubts.append(
                f"the fit has not settled in {steps} updates (raise validation.fqe.steps)"
            )
        elif diagnostics["spread"] > MOST_SPREAD:
            doubts.append(
                "independent fits disagree widely (the log covers too little of its path)"
            )
        return doubts
