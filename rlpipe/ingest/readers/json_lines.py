"""JSON with one step on each line, or one array of steps."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import IncompleteLogError, NotALogError
from rlpipe.ingest.readers.nested_json import is_row, rows_in
from rlpipe.ingest.readers.probe import Probe
from rlpipe.ingest.tables.columns import flatten_values
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.ingest.text_files import LONGEST_LINE, lines_of, open_text, sample_of

BATCH_ROWS = 20_000
ASIDE = re.compile(r"[\s\x1a\ufeff]*($|//|#|```)")
"""A line that is blank, a comment, or the fence that came along with a copy."""
JsonRow = tuple[int, dict[str, Any]]


def recognises(probe: Probe) -> bool:
    return "{" in probe.text and bool(re.match(r'(\[\s*){0,2}\{\s*"', start_of_json(probe.text)))


def start_of_json(text: str) -> str:
    """The text below any comments."""
    lines = text.splitlines(keepends=True)
    return "".join(itertools.dropwhile(ASIDE.match, lines)).lstrip()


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
        try:
            value, position = decoder.raw_decode(text, blank.end())
        except ValueError as error:
            raise IncompleteLogError(f"the JSON is cut short or damaged: {error}.") from None
        for item in value if isinstance(value, list) else [value]:
            rows += item if isinstance(item, list) else [item]
    if not all(isinstance(row, dict) for row in rows):
        raise NotALogError("its JSON should be a list of objects, one for each step.")
    yield from enumerate(rows)
