"""Scoring a policy from the log alone, and saying when that score cannot be trusted."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlpipe.config.validation import FqeSettings
from rlpipe.data.dataset import Dataset
from rlpipe.policy.header import Scaling
from rlpipe.policy.policy import Policy, load_policy
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.spaces import Floats
from rlpipe.validation import fqe
from rlpipe.validation.evidence import Method, Sample
from rlpipe.validation.trial import Purpose
from rlpipe.validation.wording import number, percent

MOST_GAP = 0.15
MOST_DRIFT = 0.05
MOST_ROWS = 500_000
MOST_STATES = 2_000
_NEIGHBOURS, _QUERIES, _REFERENCES = 10, 500, 20_000
_CHUNK = 16_384


class Estimates:
    """Cases are the first states of held-out episodes, and each round fits critics of its own."""

    method: Method = "fqe"
    scenarios: Sequence[str] = ()

    def __init__(
        self, log: Dataset, gamma: float, holdout: float, settings: FqeSettings, source: str
    ) -> None:
        self._log, self._gamma, self._settings, self._source = log, gamma, settings, source
        held_out = log.held_out(holdout)
        self._split = bool(held_out.any() and not held_out.all())
        self._tested = held_out if self._split else np.ones_like(held_out)
        self._fitted = ~held_out if self._split else self._tested
        facts = log.statistics
        self._scaling = Scaling.fit(facts.observation_mean, facts.observation_std, 0, 1)

    def logged(self) -> list[float]:
        rewards = self._log.table[:, self._log.layout.reward]
        return [
            float(rewards[start : start + length] @ self._gamma ** np.arange(length))
            for start, length in self._cases("test")[["start", "length"]].tolist()
        ]

    def score(
        self, policy: Path, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        actor, layout, steps = load_policy(policy), self._log.layout, self._settings.steps
        seed = derive_seed(self._source, purpose)
        random = np.random.default_rng(seed)
        rows = self._rows(self._fitted, MOST_ROWS, random)
        log = fqe.Transitions(
            observation=self._scaled(rows[:, layout.observation]),
            action=self._encoded(rows[:, layout.action]),
            reward=torch.tensor(rows[:, layout.reward]),
            continues=torch.tensor(1 - rows[:, layout.terminated]),
            next_observation=self._scaled(rows[:, layout.next_observation]),
            next_action=self._actions(actor, rows[:, layout.next_observation]),
        )
        firsts = self._log.table[self._cases(purpose)["start"], layout.observation]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            result = fqe.fit(
                log,
                self._scaled(firsts),
                self._actions(actor, firsts),
                self._gamma,
                self._settings,
                lambda step: progress("validate", step, steps),
            )
        diagnostics = {
            "gap": result.gap,
            "drift": result.drift,
            **self._strays(actor, random),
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

    def _scaled(self, observations: Floats) -> Tensor:
        mean, std = self._scaling.observation_mean, self._scaling.observation_std
        return (torch.tensor(observations) - torch.tensor(mean)) / torch.tensor(std)

    def _encoded(self, actions: NDArray[np.generic]) -> Tensor:
        """Actions as the log holds them, scaled to [-1, 1] or as one-hot choices."""
        spec, values = self._log.spaces.action, torch.tensor(actions)
        if spec.kind == "discrete":
            return torch.nn.functional.one_hot(values[:, 0].long(), spec.size).float()
        low, high = torch.tensor(spec.low), torch.tensor(spec.high)
        return (2 * values.float() - low - high) / torch.where(high > low, high - low, 1.0)

    def _actions(self, policy: Policy, observations: Floats) -> Tensor:
        chunks = range(0, len(observations), _CHUNK)
        actions = np.concatenate([policy(observations[at : at + _CHUNK]) for at in chunks])
        return self._encoded(actions.reshape(len(observations), -1) - policy.spaces.action.start)

    def _strays(self, policy: Policy, random: np.random.Generator) -> dict[str, float]:
        """The distance from an action to the nearest that was logged in similar states."""
        layout = self._log.layout
        queries = self._rows(self._tested, _QUERIES, random)
        references = self._rows(self._fitted, _REFERENCES, random)
        distances = torch.cdist(
            self._scaled(queries[:, layout.observation]),
            self._scaled(references[:, layout.observation]),
        )
        # States that are exactly as near as the last neighbour are neighbours too.
        reach = distances.kthvalue(min(_NEIGHBOURS, len(references)), keepdim=True).values
        logged = self._encoded(references[:, layout.action])
        discrete = self._log.spaces.action.kind == "discrete"
        full = math.sqrt(2 if discrete else 4 * logged.shape[1])

        def stray(actions: Tensor) -> float:
            apart = torch.cdist(actions, logged).masked_fill_(distances > reach, math.inf)
            return float(apart.min(1).values.mean()) / full

        return {
            "stray": stray(self._actions(policy, queries[:, layout.observation])),
            "log_stray": stray(self._encoded(queries[:, layout.action])),
        }

    def _beyond_log(self) -> float:
        """The share of the discount's weight that falls after the log's episodes were cut off."""
        cases = self._cases("test")
        ended = self._log.table[cases["start"] + cases["length"] - 1, self._log.layout.terminated]
        return float(np.mean((1 - ended) * self._gamma ** cases["length"]))

    def _doubts(self, diagnostics: dict[str, float]) -> list[str]:
        doubts = []
        if not self._split:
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
        return doubts
