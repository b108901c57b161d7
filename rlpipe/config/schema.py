"""What the settings' models say about a key, so that no list of keys is kept by hand."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from rlpipe.config.document import KeyPath


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, however it is nested or annotated."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [found for member in get_args(annotation) for found in alternatives(member)]
    return [annotation]


def sections_among(types: list[Any]) -> list[type[BaseModel]]:
    return [
        kind
        for kind in types
        if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)
    ]


def keys_of(section: type[BaseModel]) -> dict[str, Any]:
    """Each key as the file spells it, with its annotation."""
    return {field.alias or name: field.annotation for name, field in section.model_fields.items()}


def types_at(root: Any, path: KeyPath) -> list[Any]:
    """Every type that a value at `path` may have. None at all means that there is no such key."""
    types = alternatives(root)
    for part in path:
        inner = [keys[str(part)] for keys in map(keys_of, sections_among(types)) if part in keys]
        for kind in types:
            if get_origin(kind) is dict:
                inner.append(get_args(kind)[1])
            elif get_origin(kind) in (list, tuple) and isinstance(part, int):
                inner.extend(item for item in get_args(kind) if item is not Ellipsis)
        types = [found for annotation in inner for found in alternatives(annotation)]
    return types


def choices_among(types: list[Any]) -> list[str]:
    literals = (kind for kind in types if get_origin(kind) is Literal)
    return list(dict.fromkeys(str(choice) for kind in literals for choice in get_args(kind)))


def all_paths(section: type[BaseModel], above: KeyPath = ()) -> Iterator[KeyPath]:
    for key, annotation in keys_of(section).items():
        yield (*above, key)
        for inner in sections_among(alternatives(annotation)):
            yield from all_paths(inner, (*above, key))
