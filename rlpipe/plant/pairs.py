"""Which readings are setpoints, and of what. It needs no torch."""

import ast
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.control import EpisodicPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.formulas.columns import entries_named as entries_named
from rlpipe.formulas.columns import plain, unknown_column
from rlpipe.formulas.expression import Expression
from rlpipe.policy.history import Pair
from rlpipe.spaces.specs import Floats, reading_names

_SETPOINT = re.compile(r"(^|_)(sp|sv|set_?point|target|reference|ref|goal|desired|soll)(?=_|$)")
_MEASURED = re.compile(r"(^|_)(pv|measured|actual|achieved|ist)(?=_|$)")
_STILL = 0.8
"""A setpoint stays as it is on at least this share of steps."""


def exogenous_entries(settings: EpisodicPipeline, dataset: Dataset) -> list[int]:
    """The places of `data.columns.exogenous` in the flat observation."""
    names, entries = reading_names(dataset.spaces.observation), []
    for name in (settings.data and settings.data.columns.exogenous) or ():
        place = [int(name)] if name.isdecimal() and int(name) < len(names) else []
        if not (found := entries_named(name, names) or place):
            why = unknown_column(name, names)
            raise InputError(f"data.columns.exogenous must name observations, and {why}")
        entries += found
    return sorted(set(entries))


def pairs_of(settings: EpisodicPipeline, dataset: Dataset) -> tuple[Pair, ...]:
    """From the differences in the reward formula, and from the names. Or else from the values."""
    names = reading_names(dataset.spaces.observation)
    exogenous = exogenous_entries(settings, dataset)
    rows, layout = dataset.table[:: len(dataset.table) // 20_000 + 1], dataset.layout
    unchanged = rows[:, layout.observation] == rows[:, layout.next_observation]
    still = unchanged.sum(0) > _STILL * len(rows)

    def evidence(entry: int) -> tuple[bool, ...]:
        return entry in exogenous, bool(_SETPOINT.search(plain(names[entry]))), still[entry]

    pairs = []
    for sides in _differences((settings.data and settings.data.reward) or "0", names):
        entries = sorted((side for side in sides if isinstance(side, int)), key=evidence)
        levels = [side for side in sides if isinstance(side, float)]
        if entries and levels:
            pairs.append(Pair(reading=entries[0], level=levels[0]))
        elif len(entries) == 2 and evidence(entries[0]) < evidence(entries[1]):
            pairs.append(Pair(reading=entries[0], setpoint=entries[1]))
    pairs += _by_names(names)
    pairs = pairs or _by_values(rows[:, layout.observation], still)
    return tuple(dict.fromkeys(pair for pair in pairs if pair.reading not in exogenous))


def _differences(formula: str, names: Sequence[str]) -> Iterator[list[int | float | None]]:
    """Both sides of each subtraction: an entry of the observation, a constant, or neither."""
    quoted = re.sub(r"`([^`]+)`", lambda match: repr(match[1]), formula)
    nodes = list(ast.walk(ast.parse(" ".join(quoted.split()), mode="eval")))
    # A constant is a setpoint where both sides of it cost. In `max(temp - 85, 0)` it is a limit.
    both_sides = [n.left for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Pow)]
    both_sides += [
        n.args[0] for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "abs"
    ]
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            sides = [_side(side, names) for side in (node.left, node.right)]
            yield [s if node in both_sides or isinstance(s, int) else None for s in sides]


def _side(node: ast.expr, names: Sequence[str]) -> int | float | None:
    side, probe = Expression(ast.unparse(node), "data.reward"), np.array([-7.0, 3.0])
    with np.errstate(all="ignore"):
        value = side.value(lambda *_: probe)
    if not side.reads:
        return float(value) if np.isfinite(value) else None
    if len(side.reads) > 1 or not np.array_equal(value, probe):
        return None
    column, entry = side.variables[0].column, side.variables[0].entry
    found = entries_named(column if entry is None else f"{column}[{entry}]", names)
    return found[0] if len(found) == 1 else None


def _by_names(names: Sequence[str]) -> list[Pair]:
    """`temp` and `temp_sp`, or `TIC1.PV` and `TIC1.SP`."""
    spelt = [plain(name) for name in names]
    measured = {_MEASURED.sub("", name).strip("_"): entry for entry, name in enumerate(spelt)}
    return [
        Pair(reading=measured[stem], setpoint=entry)
        for entry, name in enumerate(spelt)
        if _SETPOINT.search(name) and (stem := _SETPOINT.sub("", name).strip("_")) in measured
    ]


def _by_values(readings: Floats, still: NDArray[np.bool_]) -> list[Pair]:
    """A column that changes in rare steps, and that a moving one stays close to."""
    pairs = []
    for setpoint in np.flatnonzero(still).tolist():
        apart = np.where(still, np.inf, np.abs(readings - readings[:, [setpoint]]).mean(0))
        if apart.min() < readings[:, setpoint].std() / 2:
            pairs.append(Pair(reading=int(apart.argmin()), setpoint=setpoint))
    return pairs
