"""A batch of any table as flat columns: a map becomes one column for each of its keys."""

import ast
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from rlpipe.formulas.columns import Path

Columns = dict[Path, Any]
"""Arrow arrays, or Python lists that are converted only if they are used."""
SAMPLE_ROWS = 200


class FirstCells(Mapping[Path, list[str]]):
    """The filled cells among each column's first, as text. A column of lists shows none."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __iter__(self) -> Iterator[Path]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, path: Path) -> list[str]:
        return self._texts(path, SAMPLE_ROWS)

    def first(self, path: Path) -> str:
        return next(iter(self._texts(path, 3)), "")

    def _texts(self, path: Path, rows: int) -> list[str]:
        values = self._columns[path][:rows]
        if not isinstance(values, list):
            try:
                values = values.cast(pa.string()).to_pylist()
            except pa.ArrowException:
                return []
        if set(map(type, values)) != {str}:
            values = [str(v) for v in values if v is not None and not isinstance(v, list)]
        return list(filter(None, map(str.strip, values)))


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
    first = next(filter(None, (cell.as_py() for cell in array[:100])), "")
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
