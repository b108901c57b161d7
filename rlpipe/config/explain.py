"""Turning pydantic's errors into one line for each mistake in a pipeline file."""

import difflib
import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from rlpipe.config import schema
from rlpipe.config.document import Document, KeyPath, dotted

MAX_MISTAKES = 10

_EXPECTED = {
    "model_type": "a section of keys",
    "model_attributes_type": "a section of keys",
    "dict_type": "a section of keys",
    "tuple_type": "a list",
    "list_type": "a list",
    "string_type": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def path_of(error: ErrorDetails, value: Any) -> KeyPath:
    """The error's place in the file. pydantic's own also names the members of unions."""
    path: list[str | int] = []
    for part in error["loc"]:
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            path.append(part)
            value = value[part]
    if error["type"] == "missing":
        path.append(error["loc"][-1])
    return tuple(path)


def explain(errors: list[ErrorDetails], document: Document, root: type[BaseModel]) -> list[str]:
    by_path: dict[KeyPath, list[ErrorDetails]] = {}
    for error in errors:
        by_path.setdefault(path_of(error, document.value), []).append(error)
    # A union fails once for each member. The member that got furthest is the one that was meant.
    outer = {path[:length] for path in by_path for length in range(len(path))}
    paths = [path for path in by_path if path not in outer]
    lines = []
    for path in paths[:MAX_MISTAKES]:
        origin = document.origins.get(path)
        where = dotted(path) + (f" ({origin.place})" if origin else "")
        problem = _problem(by_path[path], path, root)
        lines.append(f"{where}: {problem}" if where else problem)
    if len(paths) > MAX_MISTAKES:
        lines.append(f"and {len(paths) - MAX_MISTAKES} more")
    return lines


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower = {name.lower(): name for name in known}
    typed = word[:100].lower()
    close = difflib.get_close_matches(typed, by_lower, n=1)
    close = close or [name for name in by_lower if len(typed) > 2 and typed in name]
    return by_lower[close[0]] if close else None


def _problem(errors: list[ErrorDetails], path: KeyPath, root: type[BaseModel]) -> str:
    first = errors[0]
    types = schema.types_at(root, path)
    if first["type"] == "extra_forbidden":
        return _unknown_key(first, path, root)
    if first["type"] == "missing":
        return "is required."
    if first["type"] == "union_tag_invalid":
        key = _discriminator(schema.sections_among(types))
        choices = schema.choices_among(schema.types_at(root, (*path, key)))
        given = first["ctx"]["tag"]
        wanted = f"`{dotted((*path, key))}` should be one of {', '.join(choices)}"
        return f"{wanted}, not {_shown(given)}.{_hint(given, choices, [])}"
    if path == ("name",) and first["type"] == "string_pattern_mismatch":
        return "should be up to 100 letters, digits, `-`, `_` and `.`, as it names a folder."
    if raised := [error for error in errors if error["type"] == "value_error"]:
        text = str(raised[0]["ctx"]["error"])
        return text if text.endswith((".", "?")) else f"{text}."
    wanted = " or ".join(dict.fromkeys(map(_expected, errors)))
    given = first["input"]
    hint = _hint(given, schema.choices_among(types), types)
    return f"should be {wanted}, not {_shown(given)}.{hint}"


def _expected(error: ErrorDetails) -> str:
    if error["type"] == "string_pattern_mismatch":
        return f"text that matches {error['ctx']['pattern']}"
    if error["type"] in ("too_short", "too_long"):
        context = error["ctx"]
        if "min_length" in context:
            return f"a list of at least {context['min_length']}"
        return f"a list of at most {context['max_length']}"
    return _EXPECTED.get(error["type"], error["msg"].removeprefix("Input should be "))


def _hint(given: Any, choices: list[str], types: list[Any]) -> str:
    if isinstance(given, str) and (choice := nearest(given, choices)):
        return f" Did you mean `{choice}`?"
    if type(None) in types and str(given).lower() in ("none", "false", "nil", "skip"):
        return " Write `null` for none."
    if isinstance(given, str) and re.fullmatch(r"[-+]?\d[\d.]*([, ']\d+)+(\.\d+)?", given):
        return " Write numbers as 20000, 20_000 or 0.99, and lists as [64, 64]."
    return ""


def _unknown_key(error: ErrorDetails, path: KeyPath, root: type[BaseModel]) -> str:
    key = str(path[-1])
    if key.isdigit():
        return "unknown key. A comma ends a value: write numbers as 20000, 20_000 or 0.99."
    sections = schema.sections_among(schema.types_at(root, path[:-1]))
    if len(sections) > 1 and (tag := _discriminator(sections)):
        by_tag = {schema.choices_among([schema.keys_of(s)[tag]])[0]: s for s in sections}
        if owners := [name for name, section in by_tag.items() if key in schema.keys_of(section)]:
            return f"applies only with `{tag}: {'` or `'.join(owners)}`."
        sections = [by_tag[str(part)] for part in error["loc"][-2:-1] if part in by_tag] or sections
    known = list(dict.fromkeys(name for section in sections for name in schema.keys_of(section)))
    elsewhere = dict.fromkeys(
        dotted(other) for other in schema.all_paths(root) if key in (other[-1], dotted(other))
    )
    if key in elsewhere:
        return f"unknown key. In a file, write `{key}` as nested sections."
    guesses = [dotted((*path[:-1], close))] if (close := nearest(key, known)) else []
    if guesses := [*guesses, *elsewhere]:
        return f"unknown key. Did you mean `{'` or `'.join(guesses)}`?"
    return f"unknown key. The keys here are {', '.join(known)}."


def _discriminator(sections: list[type[BaseModel]]) -> str:
    """The key whose one permitted value tells these sections apart."""
    every = [schema.keys_of(section) for section in sections]
    for key in every[0]:
        if all(key in keys and len(schema.choices_among([keys[key]])) == 1 for keys in every):
            return key
    return ""


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
