"""Carrying out a trial: pairs of blocks, in each of which chance says who goes first."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlpipe.data.service_log import BLOCK, Tags
from rlpipe.formulas.expression import Expression, Variable
from rlpipe.formulas.lost import Row
from rlpipe.ingest.limits import Limits
from rlpipe.serving.baseline import tag_of
from rlpipe.serving.experiments.measurement import Block, TrialPlan, TrialProgress, measured
from rlpipe.serving.experiments.running import Ending, Running
from rlpipe.serving.guards.sensors import is_number
from rlpipe.serving.served import Served, Watched
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Experiment
from rlpipe.text import number


class Trial(Running[TrialPlan, TrialProgress]):
    progress_type = TrialProgress

    def __init__(
        self, record: Experiment, plan: TrialPlan, served: Served, registry: Registry, own: Limits
    ) -> None:
        super().__init__(record, plan, served.without_policy(), registry, own)
        self._candidate, served.guards.alarm = served, self._alarm
        # Upsets may carry any controller past a limit, so the log sets what is allowed.
        self._edges = {
            name: (min(low, plan.reached[name][0]), max(high, plan.reached[name][1]))
            for name, (low, high) in self._edges.items()
            if name in plan.reached
        }
        self._terms = [Expression(text, "data.reward") for text in plan.terms]
        reads = {read for term in self._terms for read in term.reads}
        self._tags = {each: tag_of(each, served.tags.names) for each, _ in reads}
        shifts = [shift for _, shift in reads]
        # A reward is worked out a step late, when the action is known whoever chose it.
        self._lag = max([1, *shifts])
        reach = self._lag - min([0, *shifts]) + 1
        self._rows: defaultdict[str, deque[dict[str, Any]]] = defaultdict(
            lambda: deque(maxlen=reach)
        )
        self._inside: defaultdict[str, set[str]] = defaultdict(set)
        """The readings that a unit's candidate has had within their limits, in its present turn."""
        self._objection: str | None = None
        """The record's guard's, until both sides have had a turn."""
        self._due = True

    def has_candidate(self, unit: str) -> bool:
        return self._units[unit].blocks[-1].candidate

    def served_for(self, unit: str, champion: Watched | None) -> Watched:
        """With no champion the candidate shadows the other blocks, and so keeps its history."""
        return champion if champion and not self.has_candidate(unit) else self._candidate

    def marks(self, unit: str, tags: Tags) -> tuple[Tags, Mapping[str, Any]]:
        return tags.in_trial, {BLOCK: self._units[unit].blocks[-1].number}

    def observe(self, unit: str, readings: Row, applied: Row, last_reward: float | None) -> None:
        """A step that was in the hands of its block's side. Its own fallbacks count against it."""
        own, rows, plan = self._units[unit], self._rows[unit], self.plan
        block = own.blocks[-1]
        for name in applied if rows else ():
            rows[-1][name] = readings.get(name) if rows[-1][name] is None else rows[-1][name]
        rows.append({**readings, **applied})
        block.present += 1
        given = _numbers(readings, plan.adjustment.names)
        if not np.isfinite(given).all():
            return
        averages = plan.adjustment.averaged(np.array(own.averages) if own.averages else None, given)
        own.averages = averages.tolist()
        if own.step % plan.block >= plan.washout and len(rows) == rows.maxlen:
            told = [last_reward] if plan.told and last_reward is not None else None
            shown = _numbers(rows[-1 - self._lag], plan.shown)
            covariates = plan.adjustment.covariates(averages, given)
            block.add(np.r_[told or self._rewards(rows), shown, covariates])

    def _rewards(self, rows: deque[dict[str, Any]]) -> list[float]:
        def lookup(variable: Variable, shift: int) -> Any:
            return rows[shift - 1 - self._lag].get(self._tags[variable])

        with np.errstate(all="ignore"):
            return [
                float(term.value(lambda *read: np.float64(lookup(*read))))
                if all(is_number(lookup(*read)) for read in term.reads)
                else math.nan
                for term in self._terms
            ]

    def keep_limits(self, unit: str, readings: Row) -> None:
        """End it if the candidate has taken a reading beyond them."""
        for name, (low, high) in self._edges.items() if self.has_candidate(unit) else ():
            if not is_number(value := readings.get(name)):
                continue
            if low <= value <= high:
                self._inside[unit].add(name)
            elif name in self._inside[unit]:
                reason = f"Under the candidate, {name} of unit {unit!r} broke its limit"
                self.end(f"{reason}, at {number(value)}.", "worse")

    def _alarm(self, unit: str | None, cause: str) -> None:
        """In place of a hand-back, which would hold for a champion too."""
        if unit is not None:
            self.end(f"Under the candidate, in unit {unit!r} {cause}", "worse")
        else:
            self._objection = f"By the log, {cause.replace('champion', 'candidate')}"
            self._weigh_objection()

    def _weigh_objection(self) -> None:
        """The weather is to blame if the other side does more like the candidate than the log."""
        means = []
        for side in (True, False):
            blocks = [b for own in self._units.values() for b in own.blocks if b.candidate == side]
            if (steps := sum(block.measured for block in blocks)) < self.plan.washout:
                return
            means.append(sum(sum(block.sums[: len(self._terms)]) for block in blocks) / steps)
        if self._objection and means[1] > (means[0] + self.plan.logged) / 2:
            self.end(self._objection, "worse")
        self._objection = None

    def _advanced(self, own: TrialProgress, steps: int) -> None:
        if steps > 1:
            self._rows[own.unit].clear()
        block = own.step // self.plan.block
        if not own.blocks or own.blocks[-1].number != block:
            candidate = self.plan.has_candidate(own.unit, block)
            own.blocks.append(Block(number=block, candidate=candidate))
            if not candidate:
                self._inside[own.unit].clear()
            if self._objection:
                self._weigh_objection()
            if not block % 2:
                self._due = True
                self._sync_soon()

    def _outcome(self, ending: Ending | None) -> Ending | None:
        if not (self._due or ending):
            return None
        self._due = False
        found = measured(self.record, self.plan, self._files.units(TrialProgress))
        return found.ended(*ending) if ending else found.ended() if found.is_clear else None


def _numbers(row: Row, names: list[str]) -> Any:
    return np.array([value if is_number(value := row.get(name)) else np.nan for name in names])
