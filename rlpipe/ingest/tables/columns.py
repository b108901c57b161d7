"""A batch of any table as flat columns: a map becomes one column for each of its keys."""

import ast
import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from rlpipe.ingest.tables.roles import Path

Columns = dict[Path, Any]
"""Arrow arrays, or Python lists that are converted only if they are used."""


def flatten_arrow(arrays: Iterable[tuple[str, Any]], prefix: Path = ()) -> Columns:
    columns: Columns = {}
    for name, array in arrays:
        path = (*prefix, name)
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_struct(array.type):
            keys = [field.name for field in array.type]
            columns |= flatten_arrow(zip(keys, array.flatten(), strict=True), path)
        elif pa.types.is_map(array.type):
            columns |= flatten_values(path, [dict(row or ()) for row in array.to_pylist()])
        elif array.type in (pa.string(), pa.large_string()) and (maps := _maps_in_text(array)):
            columns |= flatten_values(path, maps)
        else:
            columns[path] = array
    return columns


def flatten_values(path: Path, values: list[Any]) -> Columns:
    first = next((value for value in values if value is not None), None)
    if isinstance(first, list) and len({type(item) is list for item in first}) > 1:
        # A tuple of a number and a vector: its positions serve as keys.
        values = [dict(enumerate(row)) if isinstance(row, list) else None for row in values]
    elif not isinstance(first, Mapping):
        return {path: values}
    maps = [row if isinstance(row, Mapping) else {} for row in values]
    columns: Columns = {}
    for key in dict.fromkeys(key for row in maps for key in row):
        columns |= flatten_values((*path, str(key)), [row.get(key) for row in maps])
    return columns


def _maps_in_text(array: Any) -> list[Any]:
    first = next((text for text in array[:100].to_pylist() if text), "")
    if not first.startswith("{") or not _map_in_text(first):
        return []
    return [_map_in_text(text or "") for text in array.to_pylist()]


def _map_in_text(text: str) -> Any:
    """JSON, or a dict as Python prints it, which is how pandas writes one to CSV."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, dict) else None
    return None


def as_arrow(values: Any) -> Any:
    if not isinstance(values, list):
        return values
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        # Types are mixed, so each cell is read as text is.
        texts = [
            each if isinstance(each, str) else json.dumps(each, default=str) for each in values
        ]
        return pa.array([text.encode(errors="replace").decode() for text in texts])
