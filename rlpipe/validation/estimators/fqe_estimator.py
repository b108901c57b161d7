"""Scoring a policy by fitted Q evaluation, and saying when that score cannot be trusted."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.control import EpisodicPipeline, NetworkSettings
from rlpipe.data.dataset import Dataset, blocks
from rlpipe.policy.header import Header
from rlpipe.policy.scaler import Scaler
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.text import number, percent
from rlpipe.training.compute.plan import make_plan
from rlpipe.training.experience.batch import logged_states
from rlpipe.training.handoff import fresh_header
from rlpipe.validation.estimators import fqe
from rlpipe.validation.estimators.base import Estimator, Rows
from rlpipe.validation.estimators.fqe import Support
from rlpipe.validation.evidence import Sample
from rlpipe.validation.limits import share_at_bounds
from rlpipe.validation.rounds import LOG, Contender, Purpose

MOST_GAP = 0.15
MOST_DRIFT = 0.1
MOST_SPREAD = 0.3
MOST_STATES = 2_000
STRAY_ALLOWANCE = 0.1
"""Of the logged actions' standard deviation, beyond twice the log's own distance."""
_BETTER_JUDGE = (
    "Fitted Q evaluation can misjudge a policy badly: add `simulator: {}` to the pipeline to have "
    "it trained and judged in a model that is learned from the log."
)
_COMPONENTS = 64
_QUERIES, _REFERENCES = 500, 20_000
_MOST_NUMBERS = 20_000_000  # of the states that one fit draws from


class Estimates(Estimator):
    """Cases are the first states of held-out episodes, and each round fits critics of its own."""

    def __init__(
        self, settings: EpisodicPipeline, log: Dataset, simulator: Path | None, source: str
    ) -> None:
        super().__init__(settings, log, simulator, source)
        self._fqe = settings.validation.fqe
        self._network = NetworkSettings(hidden=self._fqe.hidden, critics=fqe.CRITICS)
        self._plan = make_plan(
            settings.runtime.changed(device="cpu"),
            self._network,
            rows=self._fqe.batch_size,
            updates=self._fqe.steps,
        )
        # The critics' units go by the log, whose actions kept none of the pipeline's limits.
        header = fresh_header(settings.changed(limits={}), "fqe", log, Header)
        self._scaler, self._inputs = Scaler(header), header.inputs
        self._pixels = log.spaces.observation.pixels * (
            header.history.steps if header.history else 1
        )
        self._components = self._principal_components() if self._pixels else None
        references = self.some_rows(self.fitted, _REFERENCES, "references")
        discrete = log.spaces.action.kind == "discrete"
        self._support = Support(*self._pairs(LOG, references), discrete)

    def logged(self) -> list[float]:
        rewards, gamma = self.log.table[:, self.log.layout.reward], self.settings.gamma
        return [
            float(rewards[start : start + length] @ gamma ** np.arange(length))
            for start, length in self.cases("test", MOST_STATES)[["start", "length"]].tolist()
        ]

    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        steps, queries = self._fqe.steps, self.some_rows(self.tested, _QUERIES, purpose)
        with self._plan.applied(derive_seed(self.source, purpose)):
            result = fqe.fit(
                self._transitions(policy, purpose),
                *self._pairs(policy, self.cases(purpose, MOST_STATES)["start"]),
                fqe.Values.of(self.log, self.settings.gamma),
                self._network,
                self._fqe,
                self._plan,
                lambda step: progress("validate", step, steps),
            )
            diagnostics = {
                "gap": result.gap,
                "drift": result.drift,
                "spread": result.spread,
                "stray": float(self._support.stray(*self._pairs(policy, queries)).mean()),
                "log_stray": float(self._support.stray(*self._pairs(LOG, queries)).mean()),
                "beyond_log": self._beyond_log(),
            }
        return Sample(
            values=result.values.mean(0).tolist(),
            error=float(result.values.mean(1).std()),
            diagnostics=diagnostics,
            doubts=self._doubts(diagnostics),
            advice=[] if self.settings.learns_simulator or self._pixels else [_BETTER_JUDGE],
            at_bounds=share_at_bounds(self.log.spaces, self.actions(policy, queries)),
        )

    def _pairs(
        self, policy: Contender, rows: Rows, following: bool = False
    ) -> tuple[Tensor, Tensor]:
        """States and the policy's actions in them, as the critics see both."""
        raw, scaler = torch.tensor(self.actions(policy, rows, following)), self._scaler
        states, actions = [], []
        for block in blocks(len(rows), 4 * (self._inputs + self._pixels + self.log.layout.width)):
            seen, mask = self.seen(rows[block], scaler.history, following)
            window = torch.tensor(seen)
            state = scaler.observation(window, None if mask is None else torch.tensor(mask))
            states.append(self._reduced(state))
            actions.append(scaler.action(raw[block], window))
        return torch.cat(states), torch.cat(actions)

    def _principal_components(self) -> tuple[Tensor, Tensor]:
        """The pixels' mean, and their map to a few features that are the same for every policy."""
        rows = self.some_rows(self.fitted, _MOST_NUMBERS // self._pixels, "pixels")
        pixels = logged_states(self.log, self._scaler, rows)[:, : self._pixels]
        with self._plan.applied(derive_seed(self.source, "pixels")):
            _, sizes, directions = torch.pca_lowrank(pixels, min(_COMPONENTS, *pixels.shape))
        size = sizes.square().mean().sqrt().clamp_min(1e-6)
        return pixels.mean(0), directions * len(rows) ** 0.5 / size

    def _reduced(self, state: Tensor) -> Tensor:
        if self._components is None:
            return state
        mean, directions = self._components
        return torch.cat(
            [(state[:, : self._pixels] - mean) @ directions, state[:, self._pixels :]], 1
        )

    def _transitions(self, policy: Contender, purpose: Purpose) -> fqe.Transitions:
        most = min(
            _MOST_NUMBERS // (self._inputs + min(self._pixels, _COMPONENTS)),
            self._fqe.steps * self._fqe.batch_size,
        )
        rows, layout = self.some_rows(self.fitted, most, purpose), self.log.layout
        reward, ended, last = torch.tensor(self.log.table[rows, layout.reward : layout.last + 1]).T
        next_state, next_action = self._pairs(policy, rows, following=True)
        if policy == LOG and (cut := last > ended).any():
            next_action[cut] = self._support.typical(next_state[cut])
        discount = self.settings.gamma * (1 - ended)
        return fqe.Transitions(*self._pairs(LOG, rows), reward, discount, next_state, next_action)

    def _beyond_log(self) -> float:
        """The share of the discount's weight that falls after the log's episodes were cut off."""
        cases = self.cases("test", MOST_STATES)
        return float(np.mean(~self.log.terminated(cases) * self.settings.gamma ** cases["length"]))

    def _doubts(self, diagnostics: dict[str, float]) -> list[str]:
        doubts = self.split_doubts()
        if self._pixels:
            doubts.append(
                f"the estimate sees images only as {_COMPONENTS} principal components, which may "
                "miss what matters"
            )
        allowed = 2 * diagnostics["log_stray"] + STRAY_ALLOWANCE * self._support.spread
        if diagnostics["stray"] > allowed:
            doubts.append(
                f"the actions lie {percent(diagnostics['stray'])} of their range from those logged "
                f"in similar states, where the log's own lie {percent(diagnostics['log_stray'])}"
            )
        if not (diagnostics["gap"] <= MOST_GAP and diagnostics["drift"] <= MOST_DRIFT):
            steps = number(self._fqe.steps)
            doubts.append(
                f"the fit has not settled in {steps} updates (raise validation.fqe.steps)"
            )
        elif diagnostics["spread"] > MOST_SPREAD:
            doubts.append(
                "independent fits disagree widely (the log covers too little of its path)"
            )
        return doubts
