"""A trial's plan, the sums of its blocks, and what they show."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np
from pydantic import BaseModel

from rlpipe.config.service import MoneySettings
from rlpipe.data.arrays import Array
from rlpipe.seeds import derive_seed
from rlpipe.serving.experiments.adjustment import Adjustment
from rlpipe.serving.experiments.running import Edges, Plan, Progress
from rlpipe.store.registry_records import Experiment, TrialVerdict
from rlpipe.text import change, count
from rlpipe.validation.gate.sequential import FEWEST_PAIRS, PairedEffect
from rlpipe.validation.statistics import Interval

DAY = 86400
_COVERED = 0.8
"""The share of its steps that a block needs."""
_FEWEST_ROUNDS = 4
"""Pairs in a row. Many units on one weekend say nothing about the week."""


class TrialPlan(Plan):
    seed: int
    block: int
    washout: int
    """The first steps of each block, which hold what the last one left, and count for nobody."""
    terms: list[str]
    """They add up to the reward."""
    told: bool
    """Whether a caller's `last_reward` stands for them."""
    shown: list[str]
    """Readings and actions whose means are compared too."""
    adjustment: Adjustment
    reached: Edges
    """How far each reading went in the log."""
    logged: float
    """The log's mean reward."""
    least: float = 0.0
    """The improvement that a win must be shown to exceed."""
    promised: Interval | None = None
    onnx: str = ""
    """The SHA-256 of the candidate's export."""

    def has_candidate(self, unit: str, block: int) -> bool:
        return derive_seed(self.seed, unit, block // 2) % 2 == block % 2


class Block(BaseModel):
    number: int
    candidate: bool
    present: int = 0
    measured: int = 0
    sums: list[float] = []
    """Of the plan's terms, what it shows, and the covariates."""

    def add(self, values: Array) -> None:
        if np.isfinite(values).all():
            self.sums, self.measured = (values + (self.sums or 0)).tolist(), self.measured + 1


class TrialProgress(Progress):
    blocks: list[Block] = []
    """The last is under way."""
    averages: list[list[float]] = []


class Compared(BaseModel):
    """Means of a step, as they would be under the same setpoints and loads."""

    label: str
    baseline: float
    difference: Interval


class TrialResult(BaseModel):
    number: int
    candidate: str
    against: str
    verdict: TrialVerdict | Literal["running"] = "running"
    reason: str = ""
    blocks: int
    """Those that count, which are whole pairs."""
    improvement: Interval | None = None
    promised: Interval | None = None
    reward: Compared | None = None
    parts: list[Compared] = []
    saving: Interval | None = None
    promised_saving: Interval | None = None
    saving_in: str = ""
    """Their unit, such as `EUR a day`."""
    shown: TrialVerdict = "level"
    """What the interval alone says."""

    @property
    def is_clear(self) -> bool:
        return self.shown != "level"

    @property
    def finding(self) -> str:
        """A clause."""
        state = f"is {self.shown} than" if self.is_clear else "is not shown to differ from"
        blocks = count(self.blocks, "block")
        text = f"in {blocks}, candidate {self.candidate} {state} {self.against}"
        if gain := self.improvement:
            text += f": {change(gain.mean)} ({change(gain.low)} to {change(gain.high)})"
        if gain and self.promised:
            text += f", where validation promised {change(self.promised.mean)}"
        return text

    def ended(self, why: str = "", verdict: TrialVerdict | None = None) -> tuple[str, TrialVerdict]:
        said = f"Trial {self.number} has ended. {why + ' ' if why else ''}"
        return f"{said}I{self.finding[1:]}.", verdict or self.shown


def measured(
    record: Experiment,
    plan: TrialPlan,
    units: Sequence[TrialProgress],
    money: MoneySettings | None = None,
) -> TrialResult:
    pairs = [pair for unit in units for pair in _pairs(unit.blocks[:-1], plan)]
    found = TrialResult(
        number=record.number,
        candidate=(record.weights or "")[:12],
        against=record.rival,
        blocks=2 * len(pairs),
        promised=plan.promised,
    )
    if len(pairs) >= FEWEST_PAIRS:
        means = np.array([[np.divide(b.sums, b.measured) for b in pair] for pair in pairs])
        _compare(found, plan, means[:, 1] - means[:, 0], means[:, 0])
        if len({block.number // 2 for block, _ in pairs}) < _FEWEST_ROUNDS:
            found.shown = "level"
    if reward := found.reward:
        worth = (money.per_reward if money else 1) * (DAY / plan.period if plan.period else 1)
        found.saving = times(reward.difference, worth)
        found.promised_saving = plan.promised and times(plan.promised, worth * abs(reward.baseline))
        found.saving_in = (
            f"{money.currency if money else 'reward'} a {'day' if plan.period else 'step'}"
        )
        found.saving_in += " for each unit" * (len(units) > 1)
    found.verdict = "running" if record.running else record.verdict or "level"
    running = f"Trial {record.number} is running. So far, {found.finding}."
    found.reason = running if record.running else record.reason
    return found


def times(interval: Interval, factor: float) -> Interval:
    return Interval(**{name: factor * bound for name, bound in interval})


def _pairs(blocks: Sequence[Block], plan: TrialPlan) -> list[tuple[Block, Block]]:
    """The baseline's block, and then the candidate's."""
    least = _COVERED * plan.block, _COVERED * (plan.block - plan.washout)
    whole = [each for each in blocks if each.present >= least[0] and each.measured >= least[1]]
    return [
        (second, first) if first.candidate else (first, second)
        for first, second in pairwise(whole)
        if first.number // 2 == second.number // 2
    ]


def _compare(found: TrialResult, plan: TrialPlan, differences: Array, baseline: Array) -> None:
    labels, terms = [*plan.terms, *plan.shown], len(plan.terms)
    effect = PairedEffect(differences[:, len(labels) :])

    def compared(label: str, columns: slice) -> Compared:
        difference, usual = (each[:, columns].sum(1) for each in (differences, baseline))
        return Compared(
            label=label, baseline=effect.mean(usual), difference=effect.interval(difference)
        )

    reward = compared("reward", slice(terms))
    if not math.isfinite(reward.difference.low):
        return
    found.reward = reward
    found.parts = [compared(label, slice(n, n + 1)) for n, label in enumerate(labels)]
    found.improvement = effect.share(differences[:, :terms].sum(1), baseline[:, :terms].sum(1))
    if reward.difference.low > plan.least * abs(reward.baseline):
        found.shown = "better"
    elif reward.difference.high < 0:
        found.shown = "worse"
