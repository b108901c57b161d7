"""What each observation of a plant's log is: a reading, a setpoint or a load. It needs no torch."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rlpipe.config.data import DataSettings
from rlpipe.data.dataset import Dataset
from rlpipe.data.windows import windows_of
from rlpipe.errors import InputError
from rlpipe.formulas.columns import entries_named, plain, unknown_column
from rlpipe.formulas.expression import Expression
from rlpipe.plant.relevance import unrelated_readings
from rlpipe.policy.history import Pair
from rlpipe.spaces.specs import Floats, ObservationSpec, reading_names

_SETPOINT = re.compile(r"(^|_)(sp|sv|set_?point|target|reference|ref|goal|desired|soll)(?=_|$)")
_MEASURED = re.compile(r"(^|_)(pv|measured|actual|achieved|ist)(?=_|$)")
_STILL, _SELDOM = 0.8, 0.1
"""The least share of steps on which a setpoint stays, and the most on which a schedule moves."""
_MOST_ROWS, _LAGS, _MOST_INPUTS = 20_000, 24, 400
_EVIDENCE = 10.0
"""The F statistic from which a column is taken to act on the plant. Chance gives about 1."""


class Roles(BaseModel, frozen=True):
    """Observations by position. A model predicts the others, and is given these from the log."""

    loads: tuple[int, ...] = ()
    setpoints: tuple[int, ...] = ()
    """They reach the plant only through the controller, so the model must not see them."""
    pairs: tuple[Pair, ...] = ()
    """Each error that a policy is shown: a reading, and what it should equal."""
    unrelated: tuple[int, ...] = ()
    """They have nothing to do with the actions or the reward, so no model or policy sees them."""
    scheduled: bool = False
    """Whether a schedule wrote the log: there is no setpoint, and the action seldom changes."""

    def by_name(self, observation: ObservationSpec) -> dict[str, str]:
        names = reading_names(observation)
        roles = ["load" if entry in self.loads else "reading" for entry in range(len(names))]
        for pair in self.pairs:
            target = f"{pair.level:g}" if pair.setpoint is None else names[pair.setpoint]
            roles[pair.reading] = f"reading, held at {target}"
        for entry in (*self.setpoints, *self.unrelated):
            roles[entry] = "setpoint" if entry in self.setpoints else "unrelated"
        for entry in observation.derived_entries:
            roles[entry] = "worked out, for the policy alone"
        return dict(zip(names, roles, strict=True))


def find_roles(data: DataSettings | None, dataset: Dataset) -> Roles:
    """From `data.columns`. Or else from the reward formula, the names and the values."""
    data = data or DataSettings(path="")
    roles, names = _loops(data, dataset), reading_names(dataset.spaces.observation.logged)
    known = {names.index(each.column) for each in dataset.spaces.observation.derived.ahead}
    if moved := sorted(known - {*roles.loads, *roles.setpoints}):
        raise InputError(
            f"data.known_ahead: {names[moved[0]]} is a reading, which the actions may move, so its "
            "coming values cannot be known. If no action moves it, list it in "
            "data.columns.exogenous."
        )
    read = [variable.column for variable in Expression(data.reward or "0", "data.reward").variables]
    needed = {entry for column in read for entry in entries_named(column, names)}
    needed |= {*known, *roles.setpoints, *(pair.reading for pair in roles.pairs)}
    scheduled = not roles.pairs and _moving(dataset) < _SELDOM
    unrelated = unrelated_readings(dataset, needed)
    return roles.model_copy(update={"unrelated": unrelated, "scheduled": scheduled})


def _moving(dataset: Dataset) -> float:
    """The share of the latest steps in which the action changed."""
    actions = dataset.table[-_MOST_ROWS:, dataset.layout.action]
    return float((actions[1:] != actions[:-1]).any(1).mean()) if len(actions) > 1 else 1.0


def _loops(data: DataSettings, dataset: Dataset) -> Roles:
    names, layout = reading_names(dataset.spaces.observation.logged), dataset.layout
    exogenous = {
        entry
        for name in data.columns.exogenous or ()
        for entry in _places(name, names, "exogenous")
    }
    if data.columns.setpoints is not None:
        pairs = list(_given_pairs(data.columns.setpoints, names))
        setpoints = {pair.setpoint for pair in pairs if pair.setpoint is not None}
        return Roles(loads=sorted(exogenous - setpoints), setpoints=sorted(setpoints), pairs=pairs)

    rows = dataset.table[:: len(dataset.table) // _MOST_ROWS + 1]
    now, after = (rows[:, side][:, : len(names)] for side in (layout.stored, layout.next_stored))
    unchanged = (now == after).sum(0) / max(len(rows), 1)
    called = [bool(_SETPOINT.search(plain(name))) for name in names]
    evidence = [(n in exogenous, called[n], unchanged[n] > _STILL) for n in range(len(names))]
    pairs = [*_by_formula(data.reward or "0", names, evidence), *_by_names(names)]
    pairs = pairs or _by_values(now, unchanged > _STILL)
    pairs = [pair for pair in dict.fromkeys(pairs) if pair.reading not in exogenous]
    targets = {
        pair.setpoint
        for pair in pairs
        if pair.setpoint is not None
        and (unchanged[pair.setpoint] > 0.5 or _is_followed(now, pair.reading, pair.setpoint))
    }
    moved = [entry for entry in range(len(names)) if entry not in exogenous | targets]
    setpoints = {n for n in targets if called[n] or not _acts_on(moved, n, dataset)}
    loads = (exogenous | targets) - setpoints
    return Roles(loads=sorted(loads), setpoints=sorted(setpoints), pairs=pairs)


def _places(name: str, names: Sequence[str], key: str) -> list[int]:
    place = [int(name)] if name.isdecimal() and int(name) < len(names) else []
    if not (found := entries_named(name, names) or place):
        why = unknown_column(name, names)
        raise InputError(f"data.columns.{key} must name observations, and {why}")
    return found


def _given_pairs(setpoints: Mapping[str, str | float], names: Sequence[str]) -> Iterator[Pair]:
    for name, setpoint in setpoints.items():
        readings = _places(name, names, "setpoints")
        if not isinstance(setpoint, str):
            yield from (Pair(reading=entry, level=setpoint) for entry in readings)
            continue
        target, *others = _places(setpoint, names, "setpoints")
        if others or target in readings:
            raise InputError(f"data.columns.setpoints: give {name} one other column, or a number.")
        yield from (Pair(reading=entry, setpoint=target) for entry in readings)


def _is_followed(observations: Floats, reading: int, setpoint: int) -> bool:
    wanted = observations[:, setpoint]
    return len(wanted) > 0 and bool(np.abs(wanted - observations[:, reading]).mean() < wanted.std())


def _acts_on(readings: list[int], column: int, dataset: Dataset) -> bool:
    """Whether a column's steps foretell the readings beyond what the actions do, as a load's do."""
    table, layout = np.asarray(dataset.table[-_MOST_ROWS:]), dataset.layout
    spec, action = dataset.spaces.observation, dataset.spaces.action
    lags = max(1, min(_LAGS, _MOST_INPUTS // (spec.logged.columns + action.columns)))
    if not readings or len(table) < 4 * _MOST_INPUTS:
        return False
    window = windows_of(table, layout, np.arange(len(table)), lags)
    window = np.delete(window, spec.derived_entries, 2)
    others = [np.delete(window, column, 2).reshape(len(table), -1), table[:, layout.action]]
    following = table[:, layout.next_observation][:, readings].astype(float)

    def unexplained(*inputs: Floats) -> NDArray[np.float64]:
        centred = np.hstack([each - each.mean(0) for each in inputs], dtype=float)
        centred /= centred.std(0) + 1e-12
        targets = following - following.mean(0)
        weights = np.linalg.lstsq(centred.T @ centred, centred.T @ targets, rcond=1e-10)[0]
        return np.asarray((targets - centred @ weights).var(0) + 1e-6 * targets.var(0) + 1e-30)

    gain = unexplained(*others) / unexplained(*others, window[:, :, column]) - 1
    return bool(gain.max() * len(table) / lags > _EVIDENCE)


def _by_formula(
    formula: str, names: Sequence[str], evidence: Sequence[tuple[bool, ...]]
) -> Iterator[Pair]:
    """Of the two sides of a difference, the setpoint is that with more evidence of being one."""
    for sides in _differences(formula, names):
        entries = sorted((s for s in sides if isinstance(s, int)), key=evidence.__getitem__)
        levels = [side for side in sides if isinstance(side, float)]
        if entries and levels:
            yield Pair(reading=entries[0], level=levels[0])
        elif len(entries) == 2 and evidence[entries[0]] < evidence[entries[1]]:
            yield Pair(reading=entries[0], setpoint=entries[1])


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
