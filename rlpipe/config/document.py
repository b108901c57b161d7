"""YAML as people type and save it, read into plain values that remember where they stood."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import yaml

from rlpipe.errors import InputError
from rlpipe.text import encoding_of

logger = logging.getLogger(__name__)

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 32

KeyPath = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# PyYAML follows YAML 1.1, where 3e-4 is text, 010 is eight and 12:30 is 750.
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_QUOTED = r"""(?<!\w)(?:"[^"\n]*"|'[^'\n]*')"""
_QUOTED_OR_BLANK = re.compile(rf"({_QUOTED})|[\t\u00a0]")
_HINTS = {
    "alias": "Put text that starts with `*` in quotes.",
    "escape": "Write a Windows path in single quotes, or with forward slashes.",
    "mapping values": "Check the indentation, and put text that holds `: ` in quotes.",
    "single document": "A pipeline file holds one pipeline: remove the second `---`.",
    "cannot start any token": "Put text that starts with %, @ or a backtick in quotes.",
    "directive": "Put text that starts with % in quotes.",
    "flow": "Check that each `[` and `{` is closed, and put text that holds one in quotes.",
}


@dataclass(frozen=True)
class Origin:
    place: str
    """`line 3`, or the override."""
    typed: str | None = None
    """A scalar as it was typed, if it had no quotes."""


@dataclass
class Document:
    value: Any = None
    origins: dict[KeyPath, Origin] = field(default_factory=dict)


class _ShallowLoader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token: Any) -> None:
        # PyYAML's time grows with the square of the number of open brackets.
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(token)


def dotted(path: KeyPath) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(parts).removeprefix(".")


def decode(content: bytes, name: str) -> str:
    if len(content) > MAX_BYTES:
        raise InputError(
            f"{name} is over {MAX_BYTES // 1024} KiB, the limit for a pipeline file. "
            "If it is a log, `rlpipe init DIR --data LOG` writes a pipeline file for it."
        )
    encoding = encoding_of(content := content.rstrip(b"\x1a"))
    text = "\0"
    with suppress(UnicodeError):
        text = content.decode(encoding)
    if "\0" in text:
        raise InputError(
            f"{name} is not a text file, and a pipeline file is YAML. "
            "If it is a log, `rlpipe init DIR --data LOG` writes a pipeline file for it."
        )
    if encoding == "cp1252":
        logger.warning("%s is not UTF-8, so it was read as Windows-1252.", name)
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def parse(text: str, name: str, *, place: str | None = None) -> Document:
    """`place` stands for every line number, where the text is not a file."""
    try:
        root = yaml.compose(_with_spaces(text, name), _ShallowLoader)
    except yaml.MarkedYAMLError as error:
        problem = " ".join(filter(None, [error.context, error.problem]))
        hint = next((hint for sign, hint in _HINTS.items() if sign in problem), "")
        mark = error.problem_mark
        line = f", line {mark.line + 1}" if mark and not place else ""
        raise InputError(f"{name}{line}: not valid YAML: {problem}. {hint}".strip()) from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{name} is nested more than {MAX_DEPTH} levels deep.") from None
    builder = _Builder(name, place)
    return Document(builder.build(root, ()) if root else None, builder.origins)


def _with_spaces(text: str, name: str) -> str:
    """Tabs and no-break spaces count as spaces outside quotes."""
    indents = re.findall(r"^[ \t]++(?=[^\s#])", text, re.MULTILINE)
    if {indent[0] for indent in indents} == {" ", "\t"}:
        line = next(n for n, line in enumerate(text.split("\n"), 1) if line.startswith("\t"))
        raise InputError(
            f"{name}, line {line} is indented with a tab and other lines with spaces, "
            "so its depth is unclear. Indent with spaces."
        )
    return _QUOTED_OR_BLANK.sub(lambda found: found[1] or " ", text)


class _Builder:
    def __init__(self, name: str, place: str | None) -> None:
        self._name = name
        self._place = place
        self._values = 0
        self.origins: dict[KeyPath, Origin] = {}

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise InputError(f"{self._name} holds over {MAX_VALUES:,} values, counting aliases.")
        if depth > MAX_DEPTH:
            raise InputError(f"{self._name} is nested more than {MAX_DEPTH} levels deep.")
        if isinstance(node, yaml.ScalarNode):
            self.origins[path] = Origin(self._at(node), None if node.style else node.value)
            return self._scalar(node)
        self.origins[path] = Origin(self._at(node))
        if node.tag == f"{_TAG}seq":
            return [self.build(item, (*path, n), depth + 1) for n, item in enumerate(node.value)]
        if node.tag == f"{_TAG}map":
            return self._mapping(node, path, depth + 1)
        raise self._refusal(node, f"the tag {node.tag} is not allowed")

    def _mapping(self, node: yaml.Node, path: KeyPath, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        seen: dict[str, yaml.Node] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != f"{_TAG}merge"):
            if not isinstance(key, yaml.ScalarNode):
                raise self._refusal(key, "a key should be a plain name")
            if key.tag == f"{_TAG}merge":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in reversed(bases):
                    if not isinstance(base, yaml.MappingNode):
                        raise self._refusal(key, "`<<` takes sections to merge")
                    mapping |= self.build(base, path, depth)
                continue
            inner = (*path, key.value)
            if key.value in seen:
                first = self._at(seen[key.value])
                raise self._refusal(key, f"`{dotted(inner)}` is given twice, first at {first}")
            seen[key.value] = key
            mapping[key.value] = self.build(value, inner, depth)
            self.origins[inner] = Origin(self._at(key), self.origins[inner].typed)
        return mapping

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        kind, text = node.tag.removeprefix(_TAG), node.value
        if kind not in {"str", "int", "float", "bool", "null", "timestamp", "value", "merge"}:
            raise self._refusal(node, f"the tag {node.tag} is not allowed")
        if kind == "null":
            return None
        if kind == "bool":
            return yaml.SafeLoader.bool_values.get(text.lower(), text)
        if node.style or len(text) > 100:
            return text
        if _INTEGER.fullmatch(text):
            return int(text)
        if _FLOAT.fullmatch(text):
            return float(text)
        if re.fullmatch(r"[-+]?\.(inf|nan)", text, re.IGNORECASE):
            return float(text.replace(".", ""))
        return int(text, 16) if re.fullmatch(r"0x[0-9a-fA-F]+", text) else text

    def _at(self, node: yaml.Node) -> str:
        return self._place or f"line {node.start_mark.line + 1}"

    def _refusal(self, node: yaml.Node, problem: str) -> InputError:
        line = "" if self._place else f", {self._at(node)}"
        return InputError(f"{self._name}{line}: {problem}.")
