"""JSON whose readings or steps lie in lists under their tags or episodes, as web APIs give it."""

from collections.abc import Iterator
from typing import Any

from rlpipe.config.data import DataSettings
from rlpipe.formulas.columns import named, plain
from rlpipe.ingest.names import READING_NAMES, tags_named, usual
from rlpipe.ingest.readers.arrays import has_steps

CONTAINERS = {"items", "values", "readings", "data", "results", "result", "points", "samples"}
CONTAINERS |= {"datapoints", "records", "rows", "history", "series", "steps", "tags", "content"}
TIMES = {*usual("time"), "t", "ts", "x", "last_changed"}
SINGULAR = {"times": "time", "timestamps": "timestamp", "values": "value"}
Object = dict[str, Any]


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
