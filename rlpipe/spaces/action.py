"""What a policy does: named parts with their limits, as plain data. It needs no torch.

An action has three forms. Its *values* are one column for each part, in the actuator's own units.
*Encoded*, as windows and networks hold it, the amounts come first and each choice is one-hot. An
environment takes it in the structure of its own space.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from types import ModuleType
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator

from rlpipe.errors import InputError
from rlpipe.spaces.nesting import Path, nested, taken_from
from rlpipe.text import some

MOST_VALUES = 1_000_000
LONGEST_HOLD = 4096
Positive = Annotated[float, Field(gt=0)]
_SLACK = 1e-6
"""Relative. More than float32 rounds a value by."""


class Part(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """An amount from `low` to `high`, a stepped amount, or a choice among `values`."""

    name: str | None = None
    low: float = -math.inf
    high: float = math.inf
    values: tuple[float, ...] = ()
    """In rising order."""
    step: Positive | None = None
    """It is a multiple of this."""
    max_move: Positive | None = None
    min_hold: Annotated[int, Field(ge=0, le=LONGEST_HOLD)] = 0
    """The steps for which a new value stays."""

    @classmethod
    def choice(cls, values: Sequence[float], **more: Any) -> Self:
        if not 0 < len(values) <= MOST_VALUES:
            raise InputError(f"A choice may have from 1 to {MOST_VALUES:,} values.")
        return cls(low=min(values), high=max(values), values=tuple(sorted(set(values))), **more)

    @property
    def whole(self) -> bool:
        """Whether it is always a whole number."""
        return all(each.is_integer() for each in self.values or [self.step or 0.5])

    def has(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of these are among its `values`, as float32 holds them."""
        return np.isin(values.astype(np.float32), np.array(self.values, np.float32))

    def __str__(self) -> str:
        text = f"an amount from {self.low:g} to {self.high:g}"
        if self.values:
            shown = [f"{value:g}" for value in self.values]
            shown = shown if len(shown) <= 12 else [*shown[:3], "...", shown[-1]]
            text = f"a choice of {', '.join(shown)}"
        text += f" in steps of {self.step:g}" if self.step else ""
        text += f", moving by at most {self.max_move:g}" if self.max_move else ""
        return text + (f", held for {self.min_hold} steps" if self.min_hold > 1 else "")


class Leaf(BaseModel, frozen=True):
    """One array of the environment's action. `path` leads to it through dicts and tuples."""

    path: Path = ()
    shape: tuple[int, ...]
    dtype: Annotated[str, Field(pattern=r"^(bool|(u?int|float)(8|16|32|64))$")] = "float32"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def labels(self) -> tuple[str, ...]:
        keys = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in self.path)
        label = keys[1:] if keys.startswith(".") else f"action{keys}"
        if self.path and self.size == 1:
            return (label,)
        return tuple(f"{label}[{entry}]" for entry in range(self.size))


class Action(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    parts: tuple[Part, ...]
    leaves: tuple[Leaf, ...]
    """The parts fill them in order."""
    joint: bool = False
    """Whether each part is an agent of a team, which chooses from `low` to `high`."""
    counted_from: int | None = None
    """In place of `start`, where limits have narrowed what a dataset holds."""
    period: Positive | None = None
    """The seconds from one step to the next, where the log gave them."""

    @classmethod
    def of(cls, *parts: Part, dtype: str = "float32") -> Self:
        """A plain vector."""
        return cls(parts=parts, leaves=(Leaf(shape=(len(parts),), dtype=dtype),))

    @classmethod
    def box(cls, low: Sequence[float], high: Sequence[float], names: Sequence[str] = ()) -> Self:
        return cls.of(*(Part(low=a, high=b) for a, b in zip(low, high, strict=True))).named(names)

    @classmethod
    def choice(cls, count: int, start: int = 0, name: str | None = None) -> Self:
        part = Part.choice(range(start, start + count), name=name)
        return cls(parts=(part,), leaves=(Leaf(shape=(), dtype="int64"),))

    @model_validator(mode="before")
    @classmethod
    def _from_one_kind(cls, stored: Any) -> Any:
        """As releases 0.1 and 0.2 stored it, with one kind for the whole action."""
        if not (isinstance(stored, dict) and "kind" in stored):
            return stored
        if stored["kind"] == "discrete":
            action = cls.choice(stored["size"], stored.get("start", 0))
        else:
            shape = [stored["size"]] if stored.get("shape") is None else stored["shape"]
            leaf = Leaf(shape=shape, dtype=stored.get("dtype", "float32"))
            action = cls(parts=cls.box(stored["low"], stored["high"]).parts, leaves=(leaf,))
        parts = action.named(stored.get("names") or ()).parts
        return {"parts": parts, "leaves": action.leaves, "joint": stored["kind"] == "joint"}

    @model_validator(mode="after")
    def _fills_the_leaves(self) -> Self:
        if not self.parts or sum(leaf.size for leaf in self.leaves) != len(self.parts):
            raise ValueError("the action's parts do not fit its structure")
        return self

    def changed(self, **fields: Any) -> Self:
        """In place of `model_copy`, which would copy what is cached too."""
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**own | fields)

    def named(self, names: Sequence[str | None]) -> Self:
        pairs = zip(self.parts, names or [part.name for part in self.parts], strict=True)
        return self.changed(parts=[part.model_copy(update={"name": name}) for part, name in pairs])

    def between(self, low: Sequence[float], high: Sequence[float]) -> Self:
        """With these bounds for its amounts."""
        parts = [
            part if part.values else part.model_copy(update={"low": float(a), "high": float(b)})
            for part, a, b in zip(self.parts, low, high, strict=True)
        ]
        return self.changed(parts=parts)

    @cached_property
    def kind(self) -> Literal["continuous", "discrete", "mixed", "joint"]:
        """`discrete` is one choice among consecutive whole numbers, which a mask can narrow."""
        first = self.parts[0]
        if not self.choices:
            return "joint" if self.joint else "continuous"
        counts = first.whole and len(first.values) == first.high - first.low + 1
        return "discrete" if counts and len(self.parts) == 1 else "mixed"

    @cached_property
    def amounts(self) -> tuple[int, ...]:
        """Their columns."""
        return tuple(column for column, part in enumerate(self.parts) if not part.values)

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """How many values each one has."""
        return tuple(len(part.values) for part in self.parts if part.values)

    @cached_property
    def entries(self) -> tuple[int, ...]:
        """For each entry of an encoded action, the column of its part."""
        return *self.amounts, *(n for n, part in enumerate(self.parts) for _ in part.values)

    @property
    def columns(self) -> int:
        return len(self.parts)

    @cached_property
    def size(self) -> int:
        """How wide it is when encoded."""
        return len(self.amounts) + sum(self.choices)

    @cached_property
    def start(self) -> int:
        """A dataset holds the values less this, and so a `discrete` action's number from 0."""
        if self.counted_from is not None:
            return self.counted_from
        return int(self.parts[0].low) if self.kind == "discrete" else 0

    @cached_property
    def low(self) -> tuple[float, ...]:
        return tuple(part.low for part in self.parts)

    @cached_property
    def high(self) -> tuple[float, ...]:
        return tuple(part.high for part in self.parts)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The log's names, or else the environment's, such as `arm[2]` or `action[0]`."""
        places = (label for leaf in self.leaves for label in leaf.labels)
        return tuple(part.name or place for part, place in zip(self.parts, places, strict=True))

    @property
    def names(self) -> tuple[str, ...] | None:
        """None where the parts have numbers alone."""
        return self.labels if self.parts[0].name or self.leaves[0].path else None

    @property
    def shape(self) -> tuple[int, ...]:
        """As one array: the environment's own, or a row of its parts if it has several."""
        return (self.columns,) if self.leaves[0].path else self.leaves[0].shape

    @property
    def dtype(self) -> str:
        """Of that array."""
        return "float32" if self.leaves[0].path else self.leaves[0].dtype

    @cached_property
    def min_hold(self) -> int:
        """The longest, or 0."""
        return max(part.min_hold if part.min_hold > 1 else 0 for part in self.parts)

    @cached_property
    def remembers(self) -> bool:
        """Whether its limits depend on earlier actions."""
        return bool(self.min_hold) or any(part.max_move for part in self.parts)

    def __str__(self) -> str:
        if self.kind != "mixed":
            return f"{self.kind}:{self.size}"
        return "mixed:" + "+".join(
            f"{len(part.values)} choices" if part.values else "amount" for part in self.parts
        )

    @property
    def described(self) -> str:
        """With the parts that make it `mixed`."""
        named = [
            f"{n} is {part}" for n, part in zip(self.labels, self.parts, strict=True) if part.values
        ]
        return f"mixed ({some(named, 3)})" if self.kind == "mixed" else str(self)

    def for_env(self, actions: NDArray[Any]) -> Any:
        """From `(..., columns)` as a dataset holds them, in the environment's structure."""
        table = self._tables.like(values := actions.astype(float) + self.start, np)
        values = np.minimum(np.maximum(values, table("low")), table("high"))  # a quicker `clip`
        if self.kind == "mixed":  # A dataset holds 0.3 only as nearly as float32 can.
            values = self.apply(values)
        arrays, first = [], 0
        for leaf in self.leaves:
            array = values[..., first : (first := first + leaf.size)]
            array = array if leaf.dtype.startswith("float") else array.round()
            arrays.append(array.astype(leaf.dtype).reshape(actions.shape[:-1] + leaf.shape)[()])
        return nested([leaf.path for leaf in self.leaves], arrays)

    def from_env(self, action: Any) -> NDArray[np.float32]:
        """One action in the environment's structure, or its values in a row, as in a dataset."""
        pieces = [(action, self.labels)]
        if self.leaves[0].path and not isinstance(action, np.ndarray):
            pieces = [
                (taken_from(action, leaf.path, "action"), leaf.labels) for leaf in self.leaves
            ]
        row = []
        for piece, labels in pieces:
            try:
                values = np.asarray(piece, np.float32).ravel()
            except (TypeError, ValueError):
                values = np.empty(0, np.float32)
            if len(values) != len(labels) or not np.isfinite(values).all():
                raise InputError(
                    f"{', '.join(labels)} should be {len(labels)} finite number(s), not {piece}."
                )
            row.append(values)
        return np.concatenate(row) - np.float32(self.start)

    def apply(
        self, wanted: Any, position: Any = None, held: Any = None, xp: ModuleType = np
    ) -> Any:
        """The values that are applied, for any that are wanted. All are `(..., columns)`.

        `position` is where each part stands, or NaN, and `held` for how many steps it has stood.
        If it stands outside its range, the range wins. Gradients pass through any rounding.
        """
        table = self._tables.like(wanted, xp)
        if held is not None and self.min_hold:
            wanted = xp.where((held < table("min_hold")) & ~xp.isnan(position), position, wanted)
        low, high = table("low"), table("high")
        if position is not None and self._tables.slowed:
            known, most = ~xp.isnan(position), table("max_move")
            position = xp.where(known, position, low)
            low, high = (
                xp.where(known, xp.clip(position - most, low, high), low),
                xp.where(known, xp.clip(position + most, low, high), high),
            )
        applied = inside = xp.clip(wanted, low, high)
        if not (self._tables.stepped or self.choices):
            return applied
        low, high = low - _SLACK * abs(low), high + _SLACK * abs(high)
        if self._tables.stepped:
            # As a fraction, so that three steps of 0.1 are 0.3.
            over, under = table("numerator"), table("denominator")
            steps = xp.round(inside * under / over)
            steps = xp.clip(steps, xp.ceil(low * under / over), xp.floor(high * under / over))
            applied = xp.where(table("steps") > 0, steps * over / under, applied)
        if self.choices:
            values = table("values")
            beyond = (values < low[..., None]) | (values > high[..., None])
            distance = abs(values - inside[..., None]) + beyond * table("span")[:, None]
            nearest = distance.argmin(-1)[..., None] == table("places")
            chooses = (table("chooses") > 0) & ~xp.isnan(inside)
            applied = xp.where(chooses, (nearest * values).sum(-1), applied)
        if getattr(inside, "requires_grad", False):
            return applied.detach() + (inside - inside.detach())
        return applied

    def stood(self, positions: Any, xp: ModuleType = np) -> Any:
        """For how many of these `(..., steps, columns)` each part has been where it is last."""
        table, last = self._tables.like(positions, xp), positions[..., -1:, :]
        same = abs(positions - last) <= 0.49 * table("steps")
        numbers = xp.arange(1, positions.shape[-2] + 1, device=positions.device)[:, None]
        return positions.shape[-2] - xp.amax(numbers * ~same, -2)

    def encode(self, values: Any, xp: ModuleType = np) -> Any:
        """A value that is none of its choice's, such as NaN, sets no entry."""
        if not self.choices:
            return values
        table = self._tables.like(values, xp)
        picked, own = values[..., table("column")], table("value")
        flag = table("flag")
        return xp.where(flag > 0, flag * (abs(picked - own) <= _SLACK * abs(own)), picked)

    def decode(self, encoded: Any, xp: ModuleType = np) -> Any:
        """It is linear, and so passes gradients. A choice with no entry set is NaN."""
        if not self.choices:
            return encoded
        table = self._tables.like(encoded, xp)
        entries = encoded[..., table("entries")]
        unset = (entries.sum(-1) == 0) & (table("chooses") > 0)
        return xp.where(unset, math.nan, (entries * table("weights")).sum(-1))

    @property
    def every_value(self) -> NDArray[np.float64]:
        """A few actions, among which each choice takes each of its values."""
        return np.array(self._tables.like(np.empty(0), np)("values").T)

    @cached_property
    def _tables(self) -> "_Tables":
        return _Tables(self)


class _Tables:
    """An action's parts as arrays. Those with a row for each part repeat its last value."""

    def __init__(self, action: Action) -> None:
        parts, widest = action.parts, max(action.choices, default=1)
        self.slowed, self.stepped = any(p.max_move for p in parts), any(p.step for p in parts)
        steps = [Fraction(str(part.step or 1)) for part in parts]
        column = np.array(action.entries)
        value = np.array([1.0] * len(action.amounts) + [v for part in parts for v in part.values])
        places, counts = np.arange(widest), np.bincount(column)[:, None]
        entries = np.unique(column, return_index=True)[1][:, None] + np.minimum(places, counts - 1)
        arrays = {
            "low": action.low,
            "high": action.high,
            "max_move": [part.max_move or math.inf for part in parts],
            "min_hold": [float(part.min_hold) for part in parts],
            "steps": [part.step or 0.0 for part in parts],
            "numerator": [float(step.numerator) for step in steps],
            "denominator": [float(step.denominator) for step in steps],
            "chooses": [float(bool(part.values)) for part in parts],
            "span": [2 * (part.high - part.low) if part.values else 0.0 for part in parts],
            "places": places,
            "values": value[entries],
            "entries": entries,
            "weights": value[entries] * (places < counts),
            "column": column,
            "value": value,
            "flag": 1.0 * (np.arange(len(column)) >= len(action.amounts)),
        }
        self._arrays = {name: np.array(values) for name, values in arrays.items()}

    def like(self, other: Any, xp: ModuleType) -> Any:
        """Gives each by name, on the device of `other`, and unless it is an index in its type."""

        def table(name: str) -> Any:
            array = self._arrays[name]
            dtype = other.dtype if array.dtype.kind == "f" else None
            return xp.asarray(array, dtype=dtype, device=other.device)

        return table
