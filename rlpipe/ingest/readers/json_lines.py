"""JSON with one step on each line, or one array of steps.

Readings or steps may also lie in lists under their tags or episodes, as web APIs give them.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.errors import IncompleteLogError, InputError, NotALogError, as_damage
from rlpipe.formulas.columns import named, plain
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.names import READING_NAMES, tags_named, usual
from rlpipe.ingest.readers.arrays import has_steps
from rlpipe.ingest.readers.probe import ASIDE, start_of_json
from rlpipe.ingest.tables.columns import flatten_values
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.ingest.text_files import LONGEST_LINE, lines_of, open_text, sample_of

BATCH_ROWS = 20_000
JsonRow = tuple[int, dict[str, Any]]
CONTAINERS = {"items", "values", "readings", "data", "results", "result", "points", "samples"}
CONTAINERS |= {"datapoints", "records", "rows", "history", "series", "steps", "tags", "content"}
TIMES = {*usual("time"), "t", "ts", "x", "last_changed"}
SINGULAR = {"times": "time", "timestamps": "timestamp", "values": "value"}
Object = dict[str, Any]


def read(path: Path, writer: DecodedFileWriter) -> None:
    writer.header.format = "JSON lines"
    load_steps(_unnested(objects_in(path, writer), writer), writer)


def _unnested(objects: Iterator[JsonRow], writer: DecodedFileWriter) -> Iterator[JsonRow]:
    first, data = list(itertools.islice(objects, 20)), writer.settings
    objects = itertools.chain(first, objects)
    if any(is_row(item, data) for _, item in first) or not any(
        next(rows_in(item, data, {}), None) for _, item in first
    ):
        yield from objects
        return
    writer.header.format, writer.header.lines = "nested JSON", False
    rows = (row for _, item in objects for row in (rows_in(item, data, {}) if item else [{}]))
    yield from enumerate(rows)


def load_steps(steps: Iterator[JsonRow], writer: DecodedFileWriter) -> None:
    loader = TableLoader(writer)
    try:
        while batch := list(itertools.islice(steps, BATCH_ROWS)):
            for place in [place for place, row in batch if not row]:
                writer.bad_line(place, "is no JSON object with a key for each field")
            places = np.array([place for place, row in batch if row])
            loader.add(flatten_values((), [row for _, row in batch if row]), places)
    except RecursionError:
        raise InputError("its JSON is nested too deeply.") from None
    loader.finish()


def objects_in(path: Path, writer: DecodedFileWriter) -> Iterator[JsonRow]:
    """A damaged line gives an empty object."""
    sample = start_of_json(sample_of(path, writer.settings.encoding))
    with open_text(path, writer.settings.encoding) as stream:
        if sample.startswith("[") or re.match(r"\{\s*[\r\n]", sample):
            yield from _whole_document(stream.read(LONGEST_LINE), writer)
            return
        writer.header.lines = True
        for number, line in enumerate(lines_of(stream, writer), 1):
            if ASIDE.match(line):
                writer.pass_over("a comment" if line.strip() else "blank", characters=len(line))
                continue
            try:
                row = json.loads(line.lstrip("\ufeff"))
            except ValueError as error:
                if writer.settings.bad_rows == "error" and not line.endswith(("\n", "\r")):
                    raise IncompleteLogError(
                        f"line {number} is not JSON ({getattr(error, 'msg', error)}), so the file "
                        "may be cut short. Mend it, or set data.bad_rows to drop_rows."
                    ) from None
                row = None
            yield number, row if isinstance(row, dict) else {}


def _whole_document(text: str, writer: DecodedFileWriter) -> Iterator[JsonRow]:
    """An array of objects, or indented objects one after another."""
    if len(text) == LONGEST_LINE:
        raise InputError(
            "it is too large to read as one JSON document. Write one step on each line."
        )
    writer.reserve_text(len(text))
    writer.header.format = "JSON"
    decoder, space = json.JSONDecoder(), re.compile(r"([\s\x1a]|(//|#|```).*)*")
    rows: list[Any] = []
    position = 0
    while (blank := space.match(text, position)) and blank.end() < len(text):
        with as_damage(ValueError, what="the JSON"):
            value, position = decoder.raw_decode(text, blank.end())
        for item in value if isinstance(value, list) else [value]:
            rows += item if isinstance(item, list) else [item]
    if not all(isinstance(row, dict) for row in rows):
        raise NotALogError("its JSON should be a list of objects, one for each step.")
    yield from enumerate(rows)


def is_row(item: Object, data: DataSettings) -> bool:
    """Whether it has a step's or a reading's own values, whatever lists it has beside them."""
    keys = [key for key, value in item.items() if not _holds_objects(value)]
    single = [key for key in keys if not isinstance(item[key], list | dict)]
    given = [*(data.columns.value or []), *tags_named(data)]
    if has_steps(keys) or any(named(name, single) for name in given):
        return True
    timed = any(plain(key) in TIMES or key in (data.columns.time or ()) for key in single)
    return timed and not any(map(_holds_rows, item.values()))


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _holds_pairs(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_pair(value[0])


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list | dict)


def _side_by_side(item: Object) -> Object:
    """A list of times, and the lists of values that are as long."""
    lists = {SINGULAR.get(plain(key), key): v for key, v in item.items() if isinstance(v, list)}
    size = next((len(each) for key, each in lists.items() if plain(key) in TIMES - {"x"}), 0)
    return {key: each for key, each in lists.items() if len(each) == size > 0}


def _holds_rows(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(_side_by_side(value)) or any(map(_holds_rows, value.values()))
    return _holds_objects(value) or _holds_pairs(value)


def rows_in(value: Any, data: DataSettings, above: Object, key: str = "") -> Iterator[Object]:
    """Each with the fields of the objects around it. The last telling key on its way is `key`."""
    if key and plain(key) not in CONTAINERS:
        above = above | {"key": key}
    if _holds_pairs(value):
        names = ("value", "time") if key == "datapoints" else ("time", "value")  # Graphite's.
        yield from (above | dict(zip(names, p, strict=True)) if _is_pair(p) else {} for p in value)
    elif isinstance(value, list):
        rows = _holds_objects(value) and is_row(value[0], data)
        for item in value:
            if rows:
                yield above | _without_states(item) if isinstance(item, dict) else {}
            else:
                yield from rows_in(item, data, above)
    elif isinstance(value, dict) and len(lists := _side_by_side(value)) > 1:
        own = above | {name: each for name, each in value.items() if not isinstance(each, list)}
        rows_of = zip(*lists.values(), strict=True)
        yield from (own | dict(zip(lists, cells, strict=True)) for cells in rows_of)
    elif isinstance(value, dict):
        inner = {name: each for name, each in value.items() if _holds_rows(each)}
        own = {name: each for name, each in value.items() if name not in inner and each != []}
        for name, each in inner.items():
            yield from rows_in(each, data, above | own, name)


def _without_states(row: Object) -> Object:
    """PI gives a digital state as an object. One of the system's, such as Scan Off, is no value."""
    for key, cell in row.items():
        if isinstance(cell, dict) and plain(key) in READING_NAMES["value"].split():
            lost = cell.get("IsSystem") or "Value" not in cell
            return row | {key: "unavailable" if lost else cell["Value"]}
    return row
