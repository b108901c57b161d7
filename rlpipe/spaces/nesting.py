"""Arrays that lie in dicts and tuples, as in Gymnasium's `Dict` and `Tuple` spaces."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlpipe.errors import InputError

Path = tuple[str | int, ...]
"""The dict keys and tuple positions that lead to an array."""


def nested(paths: Sequence[Path], leaves: Sequence[Any]) -> Any:
    """The dicts and tuples that have each leaf at its path."""
    if not paths[0]:
        return leaves[0]
    inner = {}
    for key in dict.fromkeys(path[0] for path in paths):
        places = [place for place, path in enumerate(paths) if path[0] == key]
        inner[key] = nested([paths[n][1:] for n in places], [leaves[n] for n in places])
    if set(inner) == set(range(len(inner))):
        return tuple(inner[position] for position in range(len(inner)))
    return {str(key): member for key, member in inner.items()}


def leaves_of(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each with its path, with keys in sorted order. The tree may be a Gymnasium space."""
    tree = getattr(tree, "spaces", tree)
    if not isinstance(tree, Mapping | tuple):
        yield path, tree
        return
    for key in sorted(tree) if isinstance(tree, Mapping) else range(len(tree)):
        yield from leaves_of(tree[key], (*path, key))


def taken_from(whole: Any, path: Path, what: str = "observation") -> Any:
    try:
        for key in path:
            whole = whole[key]
    except (KeyError, IndexError, TypeError):
        raise InputError(f"The {what} has no part {'.'.join(map(str, path))!r}.") from None
    return whole
