"""Guessing the roles of a plant's columns from their names and first values, for `rlpipe init`."""

import contextlib
import statistics
import tempfile
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.formulas.columns import label, plain
from rlpipe.formulas.expression import quoted
from rlpipe.ingest.decode import decode
from rlpipe.ingest.decoded import DecodedFile, DecodedFileWriter
from rlpipe.ingest.names import usual
from rlpipe.ingest.sources import Source
from rlpipe.ingest.tables.evidence import holds_dates, numbers_in
from rlpipe.ingest.tables.header import ABOUT_TIME, SAMPLE_ROWS
from rlpipe.ingest.tables.quality import QUALITY, STATUS

SETPOINT = {"sp", "setpoint", "setpt", "spt", "stpt", "set", "sv", "target", "ref", "sollwert"}
MEASUREMENT = {"pv", "temp", "temperature", "press", "pressure", "flow", "level", "fb", "feedback"}
COMMAND = {"action", "cmd", "command", "op", "mv", "co", "output", "u"}
ACTUATOR = {"valve", "vlv", "ventil", "damper", "heater", "duty", "pwm", "throttle", "out", "q"}
LOAD = {"ambient", "amb", "outdoor", "outside", "oat", "weather", "solar", "occupancy", "price"}
LOAD |= {"load", "demand", "disturbance", "feed", "inlet", "flow"}
MOST_FILES = 200


@dataclass
class Survey:
    columns: dict[str, list[str]]
    """Each column's or tag's first values."""
    roles: dict[str, list[str]] = field(default_factory=dict)
    """Those that are known already."""


@dataclass
class Guess:
    roles: dict[str, list[str]]
    reward: str | None = None
    hold: list[str] = field(default_factory=list)


def survey(sources: list[Source], data: DataSettings) -> Survey:
    """Of the first table, or of all the tags where a row is one reading."""
    tags = Survey({})
    for source in sources[:MOST_FILES]:
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder:
            writer = DecodedFileWriter(Path(folder, "records"), data)
            writer.one_of_several = len(sources) > 1
            with contextlib.suppress(InputError):
                decode(source, writer)
            table = max([writer, *writer.sections], key=lambda each: len(each.sample))
            if table.header.tags and table.header.rows:
                tags = Survey(_tag_values(table) | tags.columns, table.header.roles)
            elif table.sample and not tags.columns:
                columns = {label(path): values for path, values in table.sample.items()}
                if sum(bool(numbers_in(values)) for values in columns.values()) > 1 or source.named:
                    return _unless_readings(Survey(columns, table.header.roles), source, data)
    return tags


def _tag_values(writer: DecodedFileWriter) -> dict[str, list[str]]:
    records = DecodedFile("", writer.header, writer.path).records()
    records = records[:: 1 + len(records) // 1_000_000]
    tags, values = np.array(records["tag"]), np.array(records["value"])
    return {
        name: list(map(str, values[tags == tag][:SAMPLE_ROWS]))
        for name, tag in sorted(writer.header.tags.items())[:1000]
    }


def _unless_readings(found: Survey, source: Source, data: DataSettings) -> Survey:
    """Times, names that keep coming back, and one column of numbers are readings by any name."""
    time = _time(found.columns)
    others = {name: values for name, values in found.columns.items() if name not in time}
    numeric = [name for name, values in others.items() if _is_numeric(values)]
    names = [n for n, v in others.items() if n not in numeric and 1 < len(set(v)) <= len(v) / 2]
    if data.columns.tag or found.roles or not (time and names and len(numeric) == 1):
        return found
    columns = data.columns.changed(tag=names[:1], value=numeric, time=time)
    readings = survey([source], data.changed(columns=columns))
    return readings if "tag" in readings.roles else found


def _is_numeric(values: list[str]) -> bool:
    return 2 * len(numbers_in(values)) > len(values) and not holds_dates(values)


def _time(columns: dict[str, list[str]]) -> list[str]:
    if dated := [name for name, values in columns.items() if holds_dates(values)]:
        split = len(dated) > 1 and ":" not in columns[dated[0]][0] and ":" in columns[dated[1]][0]
        return dated[: 1 + split]
    for name, values in columns.items():
        numbers = numbers_in(values)
        rises = all(after >= before for before, after in pairwise(numbers))
        if ABOUT_TIME.search(plain(name)) and len(set(numbers)) > 1 and rises:
            return [name]
    return []


def _words(name: str) -> set[str]:
    return set(plain(name).split("_"))


def guess(found: Survey) -> Guess:
    """A name that could not be written safely is left out."""
    columns = {n: v for n, v in found.columns.items() if n.isprintable() and "`" not in n}
    known = {role: names for role, names in found.roles.items() if role in ("tag", "value", "time")}
    roles = known or {"time": _time(columns)}
    bookkeeping = {*usual("episode"), *usual("step"), *usual("done"), "column_1", "index", "id"}
    bookkeeping |= {*usual("terminated"), *usual("truncated"), "unnamed_0"}
    bookkeeping.remove("t")
    numbers = {
        name: numbers_in(values)
        for name, values in columns.items()
        if _is_numeric(values) and plain(name) not in bookkeeping and name not in roles["time"]
        if not QUALITY.search(plain(name))
        and not (STATUS.search(plain(name)) and "q" not in _words(name))
    }
    logged = [name for name in numbers if plain(name) in ("reward", "rewards")][:1]
    numbers = {name: values for name, values in numbers.items() if name not in logged}
    roles["action"] = found.roles.get("action") or _actions(numbers)
    seen = found.roles.get("observation") or [n for n in numbers if n not in roles["action"]]
    roles["observation"] = seen
    pairs = _controlled({name: numbers[name] for name in seen if name in numbers})
    roles["exogenous"] = exogenous_among(seen, controlled=list(pairs))
    errors = [f"abs(next({quoted(name)}) - {target})" for name, target in pairs.items()]
    reward = "-" + " - ".join(errors) if errors and not logged else None
    rows = max(map(len, columns.values()), default=0)
    sparse = [name for name in numbers if 2 * len(columns[name]) < rows and "tag" not in roles]
    return Guess({role: names for role, names in roles.items() if names}, reward, sparse)


def _actions(numbers: dict[str, list[float]]) -> list[str]:
    free = [name for name in numbers if not _words(name) & (SETPOINT | MEASUREMENT)]
    for words in (COMMAND, ACTUATOR):
        if found := [name for name in free if _words(name) & words]:
            amounts = [name for name in found if "%" in name or set(numbers[name]) - {0, 1}]
            return amounts or found
    return (free or list(numbers))[-1:]


def _controlled(numbers: dict[str, list[float]]) -> dict[str, str]:
    """The readings that seem to be held, each with its setpoint's name or with a number."""
    setpoints = [name for name in numbers if _words(name) & SETPOINT]
    level = {name: statistics.median(values) for name, values in numbers.items()}
    pairs = {}
    for setpoint in setpoints:
        if free := [name for name in numbers if name not in setpoints and name not in pairs]:
            ranks = [
                (len(_words(name) & _words(setpoint)), -abs(level[name] - level[setpoint]), name)
                for name in free
            ]
            pairs[max(ranks)[2]] = quoted(setpoint)
    first = sorted(numbers, key=lambda name: bool(_words(name) & LOAD))[:1]
    return pairs or {name: f"{level[name]:.3g}" for name in first}


def exogenous_among(observations: list[str], controlled: list[str]) -> list[str]:
    found = [n for n in observations if _words(n) & (SETPOINT | LOAD) and n not in controlled]
    return found if len(found) < len(observations) else []
