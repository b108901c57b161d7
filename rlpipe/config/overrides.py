"""`dotted.key=value` overrides, and which of them a deployment's caller may give."""

from typing import Any, Literal, get_args, get_origin

from rlpipe.config import schema
from rlpipe.config.document import MAX_BYTES, Document, KeyPath, Origin, dotted, parse
from rlpipe.config.pipeline import any_pipeline
from rlpipe.errors import InputError

OPEN_TO_CALLERS = (
    "seed",
    "gamma",
    "recipe",
    "network",
    "pretrain",
    "finetune",
    "validation",
    "gate.min_return",
    "runtime",
    "retrain",
)
_NAMES_THE_ENV = {"team": "factory", "language": "reward"}
"""The key that a plain name under `env` stands for, where that is not `id`."""


def split(override: str) -> tuple[KeyPath, Document]:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if len(override) > MAX_BYTES:
        raise InputError(f"An override is over {MAX_BYTES // 1024} KiB, the limit for a pipeline.")
    if not equals or not all(path):
        raise InputError(f"The override `{override}` should read dotted.key=value, as in seed=1.")
    text = text.strip()
    place = f"set by {override if len(override) < 60 else key}"
    # A glob, a time format or a column's name. No value of YAML's can start so.
    if text.startswith(("*", "%", "`", "@")):
        return path, Document(text)
    return path, parse(text, f"The override of `{key}`", place=place)


def apply(document: Document, override: str) -> None:
    path, given = split(override)
    section = document.value
    for depth, key in enumerate(path[:-1], 1):
        if isinstance(section.get(key), str) and path[:depth] == ("env",):
            section[key] = {_NAMES_THE_ENV.get(str(section.get("kind")), "id"): section[key]}
        elif section.get(key) is None:
            section[key] = {}
            if origin := given.origins.get(()):
                document.origins[path[:depth]] = Origin(origin.place)
        section = section[key]
        if not isinstance(section, dict):
            raise InputError(
                f"The override `{override}` reaches into `{dotted(path[:depth])}`, "
                "which is not a section. Set that key as a whole."
            )
    section[path[-1]] = given.value
    kept = {at: origin for at, origin in document.origins.items() if at[: len(path)] != path}
    document.origins = kept | {path + at: origin for at, origin in given.origins.items()}


def check_untrusted(override: str) -> None:
    """Refuse an override that could name code or a file.

    Only numbers, flags and fixed choices pass, so a setting added later that takes free text is
    closed until it is opened here.
    """
    path, given = split(override)
    _check(path, given.value)


def _check(path: KeyPath, value: Any) -> None:
    types = schema.types_at(any_pipeline(), path)
    name = dotted(path)
    if name == "runtime.device" or (name == "finetune.from" and value in ("champion", None)):
        return
    is_open = any(f"{name}.".startswith(f"{key}.") for key in OPEN_TO_CALLERS)
    in_sections = all(_is_section(path[:depth]) for depth in range(1, len(path)))
    # A key that does not exist has no types, and validation then offers its nearest spelling.
    if not (is_open and in_sections and (_is_section(path) or all(map(_is_inert, types)))):
        raise InputError(
            f"A deployment's overrides cannot set `{name}`. They take numbers, flags and fixed "
            f"choices under {', '.join(OPEN_TO_CALLERS)}. Change it in the pipeline file."
        )
    if path[0] in ("pretrain", "finetune") and _is_free_text(value, schema.choices_among(types)):
        raise InputError(
            f"A deployment's overrides cannot set `{name}` to text other than its fixed choices, "
            "since it could name code. Change it in the pipeline file."
        )
    if isinstance(value, dict):
        for key, inner in value.items():
            _check((*path, key), inner)


def _is_free_text(value: Any, choices: list[str]) -> bool:
    """An algorithm from outside has keys whose types are not known here."""
    if isinstance(value, list):
        return any(isinstance(each, dict) or _is_free_text(each, choices) for each in value)
    return isinstance(value, str) and value not in choices


def _is_section(path: KeyPath) -> bool:
    types = [kind for kind in schema.types_at(any_pipeline(), path) if kind is not type(None)]
    return schema.sections_among(types) == types


def _is_inert(kind: Any) -> bool:
    if get_origin(kind) in (list, tuple):
        items = (item for item in get_args(kind) if item is not Ellipsis)
        return all(_is_inert(inner) for item in items for inner in schema.alternatives(item))
    return kind in (int, float, bool, type(None)) or get_origin(kind) is Literal
