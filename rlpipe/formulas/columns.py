"""Matching the names in settings and formulas with those of a table's columns."""

import difflib
import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from rlpipe.text import some

Path = tuple[str, ...]
"""A column's name, and the keys that lead into it if it holds maps."""
Column = TypeVar("Column", str, Path)


@lru_cache(maxsize=1 << 18)
def plain(name: str) -> str:
    """`Next Obs[0]`, `nextObs.0` and `next_obs_0` are one name."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[^\W\d])(?=\d)", "_", name)
    return re.sub(r"[\W_]+", "_", spaced.casefold()).strip("_")


def label(column: str | Path) -> str:
    return column if isinstance(column, str) else ".".join(column)


def in_natural_order(name: str) -> list[tuple[int, int | str]]:
    """A sort key under which `obs_2` comes before `obs_10`."""
    pieces = re.split(r"([0-9]{1,30})", name)
    return [(0, int(piece)) if n % 2 else (1, piece.casefold()) for n, piece in enumerate(pieces)]


def in_order(columns: list[Column]) -> list[Column]:
    """Numbered columns by their numbers, and others as the file has them."""
    if len({re.sub(r"\d+", "", label(each).casefold()) for each in columns}) > 1:
        return columns
    return sorted(columns, key=lambda each: in_natural_order(label(each)))


def named(name: str, columns: Sequence[Column]) -> list[Column]:
    """The column, map or only key of a map with this name. Spelling counts only in a tie."""
    return in_order([columns[place] for place in _named(name, tuple(columns))])


@lru_cache(maxsize=256)  # Each file of a folder asks again.
def _named(name: str, columns: tuple[str | Path, ...]) -> list[int]:
    paths = [(each,) if isinstance(each, str) else each for each in columns]
    for fold in (str, lambda text: " ".join(text.casefold().split()), plain):
        wanted = fold(name)
        if fold is plain and re.search(r"[*?]", name):
            break
        found = [
            place
            for place, path in enumerate(paths)
            if any(fold(label(path[:depth])) == wanted for depth in range(1, len(path) + 1))
        ]
        if found and wanted:
            return found
    inner = [
        place
        for place, path in enumerate(paths)
        if len(path) > 1 and plain(path[-1]) == plain(name) and "next" not in path[0]
    ]
    return inner if len(inner) == 1 and not re.search(r"[*?]", name) else []


def globbed(pattern: str, columns: Sequence[Column]) -> list[Column]:
    # Headers hold brackets more often than patterns do, so they are first taken literally.
    for glob in (pattern.replace("[", "[[]"), pattern):
        matches = re.compile(fnmatch.translate(glob.casefold())).match
        if found := [each for each in columns if matches(label(each).casefold())]:
            return in_order(found)
    return []


def matching(pattern: str, columns: Sequence[Column]) -> list[Column]:
    """What a name or glob stands for. The name of a list stands for all its entries."""
    return named(pattern, columns) or globbed(pattern, columns) or globbed(f"{pattern}[*]", columns)


def entries_named(pattern: str, names: Sequence[str]) -> list[int]:
    """The places of those that are `matching`."""
    return [names.index(name) for name in matching(pattern, names)]


def unknown_column(name: str, columns: Sequence[str | Path]) -> str:
    labels = list(map(label, columns))
    close = difflib.get_close_matches(name, labels, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"no column matches {name!r}.{hint} The columns are {some(labels, 40)}."
