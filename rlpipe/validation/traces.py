"""From the steps that policies took on the same stretches to a table and trends."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.limits import LimitSettings
from rlpipe.policy.history import Pair
from rlpipe.spaces.specs import Spaces, reading_names
from rlpipe.validation.evidence import BASELINE
from rlpipe.validation.limits import excursions, limited_readings, limits_by_tag
from rlpipe.validation.plant import Figure, Stretch, Trend

Array = NDArray[Any]
_MOST_TAGS = 6


@dataclass(frozen=True)
class Traces:
    """One policy's steps. Each array starts `(stretches, steps)`, with NaN after an early end."""

    readings: Array
    """`(stretches, steps, observed values)`: what followed each action."""
    actions: Array
    """`(stretches, steps, action columns)`."""
    rewards: Array
    terms: Mapping[str, Array] = field(default_factory=dict)
    """Each term of the reward formula with its sign, by its text."""


def setpoints_of(pairs: Sequence[Pair]) -> dict[int, int | float]:
    return {pair.reading: pair.level if pair.setpoint is None else pair.setpoint for pair in pairs}


@dataclass(frozen=True)
class Comparison:
    spaces: Spaces
    traces: Mapping[str, Traces]
    """By the policy's name, the candidate first."""
    limits: Mapping[str, LimitSettings]
    setpoints: Mapping[int, int | float] = field(default_factory=dict)
    """For a reading's column, its setpoint: a column if an int, and a constant if a float."""
    moved: Sequence[int] = ()
    """The readings that actions move, where that is known."""

    def figures(self) -> list[Figure]:
        return [*self._means(), *self._excursions()]

    def stretches(self) -> list[Stretch]:
        """Where the improvement on the baseline is the median, and where it is least."""
        returns = {name: np.nansum(each.rewards, axis=1) for name, each in self.traces.items()}
        order = np.argsort(next(iter(returns.values())) - returns.get(BASELINE, 0), kind="stable")
        chosen: dict[int, Literal["typical", "worst"]] = {order[len(order) // 2]: "typical"}
        chosen.setdefault(order[0], "worst")
        return [
            Stretch(
                which=which,
                returns={name: values[stretch] for name, values in returns.items()},
                trends=self.trends(stretch),
            )
            for stretch, which in chosen.items()
        ]

    def _mean(
        self, label: str, better: Literal["higher", "lower"], steps: Iterable[Array]
    ) -> Figure:
        """`steps` has an array for each policy."""
        values = dict(zip(self.traces, map(np.nanmean, steps), strict=True))
        return Figure(label=label, values=values, better=better)

    def _means(self) -> Iterator[Figure]:
        """The reward and its terms, the errors, and the travel of each action."""
        runs, action = list(self.traces.values()), self.spaces.action
        yield self._mean("reward per step", "higher", (each.rewards for each in runs))
        for text in runs[0].terms if len(runs[0].terms) > 1 else ():
            yield self._mean(f"of which {text}", "higher", (each.terms[text] for each in runs))
        for column in self.setpoints:
            label = f"mean error of {reading_names(self.spaces.observation)[column]}"
            errors = (each.readings[..., column] - self._setpoint(each, column) for each in runs)
            yield self._mean(label, "lower", map(np.abs, errors))
        for column, tag in enumerate(action.labels):
            moves = (np.abs(np.diff(each.actions[..., column], axis=1)) for each in runs)
            if column in action.amounts and not action.joint:
                yield self._mean(f"travel of {tag} per step", "lower", moves)
            else:
                yield self._mean(f"changes of {tag} per step", "lower", map(np.sign, moves))

    def _excursions(self) -> Iterator[Figure]:
        found = {
            name: excursions(self.spaces, self.limits, each.readings)
            for name, each in self.traces.items()
        }
        for tag in limited_readings(self.spaces, self.limits):
            shares = {name: each[tag].share for name, each in found.items()}
            label = f"time with {tag} outside its limits"
            yield Figure(label=label, values=shares, better="lower", is_share=True)
            edges = limits_by_tag(self.spaces, self.limits)[tag]
            for extreme, limit in zip(("lowest", "highest"), edges, strict=True):
                if limit is not None:
                    values = {name: getattr(each[tag], extreme) for name, each in found.items()}
                    yield Figure(label=f"{extreme} {tag}", values=values, better=None)

    def _setpoint(self, each: Traces, column: int) -> Array:
        setpoint = self.setpoints[column]
        if isinstance(setpoint, float):
            return np.full(each.rewards.shape, setpoint)
        return each.readings[..., setpoint]

    def trends(self, stretch: int) -> list[Trend]:
        """The readings with a setpoint or limits, or else others, and then the actions."""
        first, readings = next(iter(self.traces.values())), reading_names(self.spaces.observation)
        watched = [*self.setpoints, *limited_readings(self.spaces, self.limits).values()]
        watched += [] if self.setpoints else self.moved
        trends = []
        for column in list(dict.fromkeys(watched) or range(len(readings)))[:_MOST_TAGS]:
            trend = self._trend(readings[column], "readings", stretch, column)
            if column in self.setpoints:
                trend.setpoint = _short(self._setpoint(first, column)[stretch])
            trends.append(trend)
        actions = enumerate(self.spaces.action.labels[:_MOST_TAGS])
        return trends + [self._trend(tag, "actions", stretch, column) for column, tag in actions]

    def _trend(self, tag: str, role: str, stretch: int, column: int) -> Trend:
        edges = limits_by_tag(self.spaces, self.limits).get(tag, ())
        return Trend(
            tag=tag,
            lines={
                name: _short(getattr(each, role)[stretch, :, column])
                for name, each in self.traces.items()
            },
            limits=[edge for edge in edges if edge is not None],
        )


def _short(values: Array) -> list[float]:
    return [float(f"{value:.6g}") for value in values[np.isfinite(values)]]
