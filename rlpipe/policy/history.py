"""What a policy with a history sees, and the limits that it keeps. Plain data, with no torch.

A window is `(rows, steps, readings + actions)` in raw units, oldest step first. Each step holds its
readings and the action that was applied before them, so the last action is where the actuator
stands. Actions are encoded, as spaces/action.py says.
"""

from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from rlpipe.spaces.action import LONGEST_HOLD, Action

FAR = 0.25
"""A reading is far outside the logged range when it is this share of the range beyond it."""
LOOP_LAGS = 3
Positive = Annotated[float, Field(gt=0)]


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Pair(_Stored):
    """A reading and its setpoint, which is another reading or else the constant `level`."""

    reading: int
    setpoint: int | None = None
    level: float = 0.0


class Loop(_Stored):
    """A PID with feed-forward, in the plant's units and with a step as the unit of time.

    With `e` the setpoint less the reading `y`, each step moves the action by
    `kp * Δe + ki * e - kd * ΔΔy`, and by each load's change times its gain.
    """

    action: int
    pair: int
    kp: float = 0.0
    ki: float = 0.0
    kd: float = 0.0
    feed_forward: dict[int, float] = {}


class History(_Stored):
    """A linear map from a window to features, and what the network's action means.

    First come the levels: the present readings and the actuator's position. The rest is zero at
    rest: each pair's error, and then for each lag, newest first, the readings' changes and moves.
    Last comes the share of each minimum hold that is still to be waited.
    """

    steps: Annotated[int, Field(ge=1, le=LONGEST_HOLD)]
    """Of a window, which also shows for how long each action has been held."""
    lags: Annotated[int, Field(ge=1)] = Field(default_factory=lambda given: given.get("steps"))
    """The latest of them, from which the features come."""
    holds: dict[int, Annotated[int, Field(ge=1)]] = {}
    """The `min_hold` of each column of the action that had one when the policy was made."""
    pairs: tuple[Pair, ...] = ()
    ignored: tuple[int, ...] = ()
    """Readings that have nothing to do with the task. Their features are always 0."""
    mean: tuple[float, ...]
    """Of each level."""
    spread: tuple[Positive, ...]
    """Of each level, each error, and the change of each level in one step."""
    rest: tuple[float, ...]
    """Where the actuator is taken to stand before an episode, if nothing says otherwise."""
    move_scale: tuple[Positive, ...] | None = None
    """With it, the network's action in [-1, 1] is a share of this move. It is 1 for a choice."""
    feedback: bool = False
    """Whether the actor is a correction to a linear clone of the logging controller."""
    loops: tuple[Loop, ...] = ()
    """With them, it is a correction to these, and the clone serves only for a hand-back."""
    logged_low: tuple[float, ...] | None = None
    logged_high: tuple[float, ...] | None = None
    """The range of each reading in the log, and in frames from the pipeline's own environment."""

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        named = [each for pair in self.pairs for each in (pair.reading, pair.setpoint or 0)]
        ranges = (self.logged_low, self.logged_high)
        if (
            len(self.spread) != 2 * self.levels + len(self.pairs)
            or not all(0 <= entry < self.readings for entry in (*named, *self.ignored))
            or self.lags > self.steps
            or not all(map(self._has_room_for, self.loops))
            or len(self.move_scale or self.rest) != len(self.rest)
            or {len(each or ()) for each in ranges} not in ({0}, {self.readings})
        ):
            raise ValueError("the sizes of its history disagree")
        return self

    def _has_room_for(self, loop: Loop) -> bool:
        return (
            self.feedback
            and self.lags >= LOOP_LAGS
            and loop.action in range(len(self.move_scale or ()))
            and loop.pair in range(len(self.pairs))
            and all(load in range(self.readings) for load in loop.feed_forward)
        )

    def weights_of(self, loop: Loop) -> NDArray[np.float64]:
        """From the features to the loop's move, as a share of `move_scale`."""
        assert self.move_scale is not None
        pair, weights = self.pairs[loop.pair], np.zeros(self.size)
        changes = self.levels + len(self.pairs)
        weights[self.levels + loop.pair] = loop.ki * self.spread[self.levels + loop.pair]
        terms = [(0, pair.reading, -loop.kp - loop.kd), (1, pair.reading, loop.kd)]
        terms += [] if pair.setpoint is None else [(0, pair.setpoint, loop.kp)]
        for lag, entry, gain in [*terms, *((0, *each) for each in loop.feed_forward.items())]:
            weights[changes + lag * self.levels + entry] += gain * self.spread[changes + entry]
        return weights / self.move_scale[loop.action]

    @property
    def levels(self) -> int:
        """How many numbers one step of a window holds."""
        return len(self.mean)

    @property
    def readings(self) -> int:
        return self.levels - len(self.rest)

    @property
    def size(self) -> int:
        """How many features there are."""
        return self.lags * self.levels + len(self.pairs) + len(self.holds)

    @property
    def moves(self) -> bool:
        return self.move_scale is not None

    def widened(self, observations: NDArray[np.float32]) -> Self:
        """With a logged range that holds these too."""
        if not (self.logged_low and self.logged_high and len(observations)):
            return self
        low = tuple(np.minimum(self.logged_low, observations.min(0)).tolist())
        high = tuple(np.maximum(self.logged_high, observations.max(0)).tolist())
        return self.model_copy(update={"logged_low": low, "logged_high": high})

    def known_range(self) -> tuple[list[float], list[float]] | None:
        """The readings that are not far outside the log. A constant may be off by a hundredth."""
        if not (self.logged_low and self.logged_high):
            return None
        low, high = np.array([self.logged_low, self.logged_high])
        margin = np.where(high > low, FAR * (high - low), 0.01 * np.maximum(abs(high), 1))
        margin[list(self.ignored)] = np.inf
        return (low - margin).tolist(), (high + margin).tolist()

    def terms(self) -> dict[str, NDArray[Any]]:
        """Features are `(flat[plus] - weight * flat[minus] - mean) / std` of the flat window."""
        width, errors = self.levels, len(self.pairs)
        places = np.arange(self.steps * width).reshape(self.steps, width)[::-1][: self.lags]
        now = places[0]
        # An error is (reading - setpoint) / -spread, which also serves a constant setpoint.
        follows = np.array([pair.setpoint is not None for pair in self.pairs], bool)
        readings = now[[pair.reading for pair in self.pairs]]
        setpoints = now[[pair.setpoint or 0 for pair in self.pairs]]
        spread, lagged = np.array(self.spread), (self.lags - 1) * width
        spread[width : width + errors] *= -1
        spread[[at + entry for at in (0, width + errors) for entry in self.ignored]] = np.inf
        return {
            "plus": np.concatenate([now, readings, places[:-1].ravel()]),
            "minus": np.concatenate([now, setpoints, places[1:].ravel()]),
            "weight": np.concatenate([np.zeros(width), follows, np.ones(lagged)]),
            "mean": np.concatenate([self.mean, [p.level for p in self.pairs], np.zeros(lagged)]),
            "std": np.concatenate([spread[:-width], np.tile(spread[-width:], self.lags - 1)]),
        }


class ReadingLimit(_Stored):
    name: str
    entry: int
    """Its place in the flat observation."""
    low: float | None = None
    high: float | None = None
    scale: Positive = 1.0
    """The size of a usual deviation, by which an excess is penalised."""


class Limits(_Stored):
    """An action's hold whatever the network says. A reading's are penalised in training."""

    action: Action
    readings: tuple[ReadingLimit, ...] = ()
