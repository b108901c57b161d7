"""What the values of a log give away: stuck sensors, wrong units, another environment."""

import numpy as np

from rlpipe.data.arrays import Array, Indices
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.log import Log
from rlpipe.spaces.action import Action
from rlpipe.text import count, some

STUCK_ROWS = 100
TRIED = 0.5
"""An action that covers less of its range is reported."""
ROUNDING = 1e-4
"""How far a value may pass a bound unreported, as a share of the bound's size."""


class _Range:
    """The smallest and largest value of each column, and the rows that pass given bounds."""

    def __init__(self, low: Array, high: Array) -> None:
        size = np.abs([low, high])
        slack = ROUNDING * np.where(np.isfinite(size), size, 0).max(0)
        self._floor, self._ceiling = low - slack, high + slack
        self.low, self.high = np.full(len(low), np.inf), np.full(len(low), -np.inf)
        self.outside = 0
        self.first = (0, 0, 0.0)
        """The row, entry and value of the first that does."""

    def add(self, numbers: Indices, values: Array) -> None:
        low, high = values.min(0), values.max(0)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        if (low < self._floor).any() or (high > self._ceiling).any():
            beyond = (values < self._floor) | (values > self._ceiling)
            if not self.outside:
                row, entry = np.argwhere(beyond)[0]
                self.first = (int(numbers[row]), int(entry), float(values[row, entry]))
            self.outside += int(beyond.any(1).sum())


class Profile:
    """Takes one log's transitions in order, a block at a time."""

    def __init__(self, log: Log, task: Task) -> None:
        self.log, self.task = log, task
        size, action = task.observation.size, task.action
        self.observations = _Range(*task.observation_range)
        self.actions = _Range(*np.array([action.low, action.high]) - action.start)
        self.chosen: dict[int, set[float]] = {
            column: set() for column, part in enumerate(action.parts) if part.values
        }
        self.rows = 0
        self._previous = np.full(size, np.nan, np.float32)
        self._changes = np.zeros(size, np.int64)
        self._run = np.zeros(size, np.int64)
        self._longest = np.zeros(size, np.int64)
        self._longest_ends = np.zeros(size, np.int64)

    def add(self, numbers: Indices, observations: Array, actions: Array) -> None:
        observations = np.ascontiguousarray(observations)
        self.observations.add(numbers, observations)
        self.actions.add(numbers, actions)
        for column, values in self.chosen.items():
            values.update((np.unique(actions[:, column]) + self.task.action.start).tolist())
        changed = np.vstack(
            [observations[0] != self._previous, observations[1:] != observations[:-1]]
        )
        changes = changed.sum(0)
        for entry in np.flatnonzero(changes < len(changed)):
            edges = np.flatnonzero(np.append(changed[:, entry], True))
            runs = np.diff(edges, prepend=-self._run[entry])
            if runs.max() > self._longest[entry]:
                self._longest[entry] = runs.max()
                self._longest_ends[entry] = numbers[max(edges[runs.argmax()] - 1, 0)]
            self._run[entry] = runs[-1]
        self._run[changes == len(changed)] = 1
        self._changes += changes
        self._previous = observations[-1]
        self.rows += len(observations)

    def report(self) -> None:
        lively = self._changes > 0.5 * (self.rows - self._longest)
        stuck = (self._longest >= STUCK_ROWS) & lively & (self._changes > 10)
        for entry in map(int, np.flatnonzero(stuck)):
            text = (
                f"the value is stuck for the {self._longest[entry]:,} rows up to here, and "
                "changes in most others."
            )
            row = int(self._longest_ends[entry])
            self.log.note("warning", "stuck-column", text, row, "observation", entry)
        if self.observations.outside:
            row, entry, value = self.observations.first
            text = (
                f"{value:g} lies outside the observation space of {self.task.env_label}, as do "
                f"values in {self.observations.outside:,} of {count(self.rows, 'row')}. Check the "
                "units and the order of the columns, and whether episodes run on past their end "
                "(data.terminal ends them)."
            )
            self.log.note("warning", "observations-outside", text, row, "observation", entry)
        if self.task.action.amounts and self.rows:
            self._report_actions()

    def _report_actions(self) -> None:
        low, high = np.array([self.task.action.low, self.task.action.high])
        if self.actions.outside:
            row, entry, value = self.actions.first
            text = (
                f"the action {value:g} lies outside the bounds [{low[entry]:g}, {high[entry]:g}], "
                f"as do those of {self.actions.outside:,} rows "
                f"({self.actions.outside / self.rows:.1%}). They are clipped."
            )
            self.log.note("warning", "actions-outside", text, row, "action", entry)
        reach = max(-self.actions.low.min(), self.actions.high.max())
        other_bounds = np.isfinite([low, high]).all() and (abs(low + 1) + abs(high - 1) > 0.5).any()
        inside_unit = low.min() >= -1 and high.max() <= 1 and not self.actions.outside
        fills_unit = 0.5 < reach <= 1 + ROUNDING and self.rows >= 20
        in_doubt = self.log.data.normalized_actions is None and not self.log.header.checked
        if in_doubt and other_bounds and fills_unit and not inside_unit:
            text = (
                f"every action lies in [-1, 1], although the bounds are {low.tolist()} to "
                f"{high.tolist()}. They may be normalised, but are read as they are. Set "
                "data.normalized_actions to true to scale them up, or to false if they are "
                "right."
            )
            self.log.note("warning", "normalized-actions", text)


def report_constants(profiles: list[Profile], findings: Findings) -> None:
    """Columns that never change in any of the logs."""
    log = profiles[0].log
    for role, ranges in (
        ("observation", [profile.observations for profile in profiles]),
        ("action", [profile.actions for profile in profiles]),
    ):
        low, high = _overall(ranges)
        names = [log.column_name(role, int(entry)) for entry in np.flatnonzero(low == high)]
        if names and sum(profile.rows for profile in profiles) > 1:
            text = f"These {role} columns are constant, and teach nothing: {some(names)}."
            findings.add("warning", "constant-column", text)


def report_untried(spec: Action, profiles: list[Profile], findings: Findings) -> None:
    """Choices, and most of an action's range, that no log has."""
    for column in profiles[0].chosen:
        tried = {value for profile in profiles for value in profile.chosen[column]}
        values = spec.parts[column].values
        if untried := [f"{value:g}" for value in values if float(np.float32(value)) not in tried]:
            shown = ", ".join(untried[:12]) + (", ..." if len(untried) > 12 else "")
            where = f" in {spec.labels[column]}" if spec.columns > 1 else ""
            text = (
                f"The log never tries {count(len(untried), 'action')} of {len(values)}{where}: "
                f"{shown}. Nothing is known of their effect."
            )
            findings.add("warning", "untried-actions", text)
    bounds = np.array([spec.low, spec.high])
    low, high = np.clip(_overall([profile.actions for profile in profiles]), *bounds)
    spans = np.ptp(bounds, axis=0)
    narrow = np.isfinite(spans) & (high - low < TRIED * spans)
    for entry in (column for column in spec.amounts if narrow[column]):
        text = (
            f"The log tries {profiles[0].log.column_name('action', entry)!r} only from "
            f"{low[entry]:g} to {high[entry]:g}, and its bounds are {bounds[0, entry]:g} to "
            f"{bounds[1, entry]:g}. Nothing is known of the effect of the rest."
        )
        findings.add("info", "untried-actions", text)


def complete_bounds(spec: Action, profiles: list[Profile], findings: Findings) -> Action:
    """The action space, with the logged range for every bound that nothing declares."""
    bounds = np.array([spec.low, spec.high])
    if np.isfinite(bounds).all():
        return spec
    logged = _overall([profile.actions for profile in profiles])
    open_ended = ~np.isfinite(bounds)
    bounds = np.where(open_ended, np.clip(logged, *bounds), bounds)
    # An action that never varied still needs a range to be scaled by.
    margin = (bounds[0] >= bounds[1]) * 1e-3 * np.maximum(1, abs(bounds[0]))
    low, high = (bounds + open_ended * margin * [[-1], [1]]).tolist()
    text = (
        f"Nothing gives the actions' bounds, so the logged range is used: from "
        f"{[float(f'{value:.6g}') for value in low]} to {[float(f'{value:.6g}') for value in high]}"
        ". The policy will stay inside it. data.action_bounds sets the real ones."
    )
    findings.add("warning", "action-bounds", text)
    return spec.between(low, high)


def _overall(ranges: list[_Range]) -> Array:
    lows, highs = [each.low for each in ranges], [each.high for each in ranges]
    return np.array([np.min(lows, axis=0), np.max(highs, axis=0)])
