"""A probe's steps and a trial's blocks, from the plant's log and what a model adds. No torch."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy.signal import lfilter

from rlpipe.config.control import ControlPipeline
from rlpipe.data.arrays import Array
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.formulas.columns import unknown_column
from rlpipe.ingest.limits import limited
from rlpipe.plant.roles import find_roles
from rlpipe.serving.baseline import reward_formula, scored
from rlpipe.serving.experiments.adjustment import Adjustment
from rlpipe.serving.experiments.measurement import DAY, TrialPlan
from rlpipe.serving.experiments.probe import ProbePlan, Tested, Usual
from rlpipe.serving.experiments.running import edges_of
from rlpipe.spaces.action import Part
from rlpipe.spaces.specs import reading_names

_MOST_ROWS, _GLITCHES, _MOST_SHOWN = 50_000, 5, 12
_HORIZONS = 16, 192

_WASHOUTS = 4
"""In a block."""
_DAILY = DAY / 4
"""A plant that takes so long to respond can move its cost to another time of the day."""
_SEASON, _PAIRS = 91 * DAY, (24, 80)
"""A trial lasts for a season at most, within these numbers of pairs."""

_PROBE_SECONDS, _PROBE_HORIZONS = 3 * DAY, (16, 64)
_SIZES = 0.02, 0.05
"""Of an action's range. Between these, a test step is one standard deviation of the log."""
_CREDIBLE = 3
"""A quiet log's model may be far off, so it counts for at most so many times the log's gain."""
_GENTLE = 4
"""The first steps have half the size."""


@dataclass(frozen=True)
class Beliefs:
    """A fitted model's, by action."""

    horizon: int | None = None
    doubts: dict[str, float] = field(default_factory=dict)
    """The spread of its response as a share of that response, up to 1."""
    gains: dict[str, Array] = field(default_factory=dict)
    """The largest change of each reading for a unit step."""


class Planner:
    def __init__(
        self,
        settings: ControlPipeline,
        dataset: Dataset,
        reference: str,
        period: float | None,
        beliefs: Beliefs,
    ) -> None:
        if not len(dataset.table) or settings.data is None:
            raise InputError("A probe or a trial is planned from the plant's log: give `data`.")
        self._settings, self._dataset, self._reference = settings, dataset, reference
        self._period, self._beliefs = period, beliefs
        self._rows, roles = dataset.table[-_MOST_ROWS:], find_roles(settings.data, dataset)
        self._names = names = reading_names(dataset.spaces.observation.logged)
        columns = self._rows[:, : len(names)].T.astype(float)
        self._errors = [
            columns[pair.reading]
            - (pair.level if pair.setpoint is None else columns[pair.setpoint])
            for pair in roles.pairs
        ]
        self._readings = dict(zip(names, columns, strict=True))
        self._setpoints, self._loads = (
            {names[entry]: self._readings.pop(names[entry]) for entry in entries}
            for entries in (roles.setpoints, roles.loads)
        )
        settling = map(_settling, self._errors or self._readings.values())
        self._horizon = beliefs.horizon or max(settling, default=_HORIZONS[0])

    def _shared(self) -> dict[str, Any]:
        own = {"dataset": self._reference, "period": self._period, "horizon": self._horizon}
        return own | {"limits": self._settings.limits}

    def trial(self, seed: int) -> TrialPlan:
        formula, data = reward_formula(self._settings), self._settings.data
        assert formula is not None
        washout, block = self._lengths()
        pairs = np.clip(_SEASON / (2 * block * (self._period or 1)), *_PAIRS)
        rewards = self._rows[:, self._dataset.layout.reward]
        rank = min(_GLITCHES, len(rewards) // 2)
        return TrialPlan(
            **self._shared(),
            steps=2 * int(pairs) * block,
            seed=seed,
            block=block,
            washout=washout,
            terms=[term.text for term in formula.terms()],
            told=not (data and data.reward),
            shown=[*self._dataset.spaces.action.labels, *self._readings][:_MOST_SHOWN],
            adjustment=Adjustment.fit(
                self._setpoints, self._loads, self._errors, rewards, self._horizon
            ),
            reached={n: np.sort(v)[[rank, -1 - rank]].tolist() for n, v in self._readings.items()},
            logged=rewards.mean(dtype=float),
        )

    def _lengths(self) -> tuple[int, int]:
        """The steps of a washout, and of a whole block."""
        told, period = self._settings.service.trial.washout, self._period
        washout = math.ceil(told / (period or 1)) if told else self._horizon
        if not period or washout * period < _DAILY:
            return washout, _WASHOUTS * washout
        days = math.ceil(washout * period / DAY)
        whole = 2 * days + (days % 7 == 0)  # or the same weekdays would always be washed out
        return round(days * DAY / period), round(whole * DAY / period)

    def probe(self, seed: int) -> ProbePlan:
        told, doubts, horizon = self._settings.service.probe, self._beliefs.doubts, self._horizon
        action = limited(self._dataset.spaces.action, self._settings.limits, self._period)
        parts = dict(zip(action.labels, action.parts, strict=True))
        for name in told.size.keys() - parts.keys():
            raise InputError(f"service.probe.size: {unknown_column(name, action.labels)}")
        movable = [name for name, part in parts.items() if part.high > part.low]
        most = max((doubts.get(name, 1) for name in movable), default=1)
        chosen = [*told.size] or [name for name in movable if doubts.get(name, 1) >= most / 2]
        if not chosen:
            raise InputError("No action can move. See `data.action_bounds` and `limits`.")
        steps = np.clip(
            _PROBE_SECONDS / (self._period or 1), *np.multiply(_PROBE_HORIZONS, horizon)
        )
        steps = round(told.duration / (self._period or 1) if told.duration else steps)
        if steps < 4 * horizon:
            raise InputError(
                f"service.probe.duration is {steps:,} steps, and the plant takes {horizon} to "
                f"respond. Give at least {4 * horizon}."
            )
        random, tested = np.random.default_rng(seed), {}
        for name in chosen:
            size = told.size.get(name) or self._size(name, parts[name], len(chosen))
            starts, levels = _schedule(parts[name], size, steps, horizon, random)
            logged = self._actions[name]
            low, high = logged.min() - size, logged.max() + size
            tested[name] = Tested(size=size, low=low, high=high, starts=starts, levels=levels)
        plan = ProbePlan(**self._shared(), steps=steps, actions=tested, readings=self._usual)
        self._foresee(plan)
        return plan

    @cached_property
    def _actions(self) -> dict[str, Array]:
        action = self._dataset.spaces.action
        columns = self._rows[:, self._dataset.layout.action].T.astype(float) + action.start
        return dict(zip(action.labels, columns, strict=True))

    @cached_property
    def _usual(self) -> dict[str, Usual]:
        found = {name: np.quantile(v, [0.01, 0.5, 0.99]) for name, v in self._readings.items()}
        return {name: Usual(low=a, median=b, high=c) for name, (a, b, c) in found.items()}

    def _gain(self, action: str, reading: str) -> float:
        """Without a sign, which a quiet log may get wrong. The log's is the spreads' ratio."""
        spread, believed = self._actions[action].std(), self._beliefs.gains.get(action)
        modelled = 0.0 if believed is None else float(believed[self._names.index(reading)])
        logged = float(self._readings[reading].std() / spread) if spread else modelled
        return min(max(modelled, logged), _CREDIBLE * logged)

    def _size(self, name: str, part: Part, sharing: int) -> float:
        """Smaller where a reading has little room to its limits."""
        if part.values:
            return float(np.diff(part.values).max())
        span = part.high - part.low
        size = usual = float(np.clip(self._actions[name].std(), *np.multiply(_SIZES, span)))
        for reading, (low, high) in edges_of(self._names, self._settings.limits).items():
            if reading in self._usual and (gain := self._gain(name, reading)):
                room = min(high - self._usual[reading].median, self._usual[reading].median - low)
                size = min(size, max(room / (3 * gain * sharing), usual / 4))
        return max(round(size / part.step), 1) * part.step if part.step else float(f"{size:.2g}")

    def _foresee(self, plan: ProbePlan) -> None:
        """The log's rewards with the steps added, and a lagged copy of them on each reading."""
        layout, labels = self._dataset.layout, self._dataset.spaces.action.labels
        rows, rate = np.array(self._rows), 1 / (1 + plan.horizon / 2)
        moved = {name: np.zeros(len(rows) + 1) for name in plan.readings}
        for name, tested in plan.actions.items():
            levels = np.resize([tested.level(step) for step in range(plan.steps)], len(rows) + 1)
            rows[:, layout.action][:, labels.index(name)] += levels[:-1]
            for reading, change in moved.items():
                change += self._gain(name, reading) * lfilter([0, rate], [1, rate - 1], levels)
        for reading, change in moved.items():
            rows[:, layout.observation][:, self._names.index(reading)] += change[:-1]
            rows[:, layout.next_observation][:, self._names.index(reading)] += change[1:]
            plan.excursions[reading] = float(abs(change).max())
        formula = reward_formula(self._settings)
        before, after = (scored(self._dataset, each, formula) for each in (self._rows, rows))
        if (known := np.isfinite(before - after)).any():
            plan.cost = float(max((before - after)[known].mean(), 0) * plan.steps)
            plan.usual_reward = float(before[known].mean() * plan.steps)


def _schedule(
    part: Part, size: float, steps: int, horizon: int, random: np.random.Generator
) -> tuple[list[int], list[float]]:
    """Up and down, for random times from an eighth of the response to all of it."""
    shortest = max(
        min(horizon // 8, 8), part.min_hold, math.ceil(2 * size / (part.max_move or 1e30))
    )
    holds = np.log([shortest, max(horizon, 2 * shortest)])
    starts: list[int] = []
    levels: list[float] = []
    start, sign = 0, random.choice([-1.0, 1.0])
    while (end := start + round(math.exp(random.uniform(*holds)))) <= steps - horizon:
        if part.values:  # A choice has no small steps, so it rests after each.
            levels.append(0.0 if len(levels) % 2 else float(size * random.choice([-1, 1])))
        else:
            gentle = len(levels) < _GENTLE and size / 2 >= (part.step or 0)
            levels.append(float(sign * size / (1 + gentle)))
        starts, start, sign = [*starts, start], end, -sign
    return [*starts, start], [*levels, 0.0]


def _settling(values: Array) -> int:
    """Twice the steps in which their autocorrelation falls to a third."""
    centred = values - values.mean()
    for lag in range(_HORIZONS[0] // 2, _HORIZONS[1] // 2):
        if centred[lag:] @ centred[:-lag] <= centred @ centred / 3:
            return 2 * lag
    return _HORIZONS[1]
