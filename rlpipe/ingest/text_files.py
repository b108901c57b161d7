"""Text files, whatever their compression and encoding."""

import io
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen

from rlpipe.errors import InputError, as_damage
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.text import encoding_of

SAMPLE_BYTES = 1 << 18
SAMPLE_LINES = 8
LONGEST_SAMPLE = 1 << 24
LONGEST_LINE = 1 << 28
ENCODING_BYTES = 1 << 26
"""How much of a file its encoding is told from."""


class _Unpacked(io.RawIOBase):
    @as_damage(Exception)  # Each of xopen's decompressors has errors of its own.
    def __init__(self, path: Path, opened: ExitStack) -> None:
        # Without the file's name, xopen goes by its content.
        file: Any = opened.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
        if file.peek(4).startswith(b"PK\x03\x04"):
            archive = opened.enter_context(zipfile.ZipFile(file))
            names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
            file.seek(0)
            file = archive.open(names[0]) if len(names) == 1 else file
        self._file: Any = opened.enter_context(xopen(file, "rb", threads=0))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with as_damage(Exception):
            return int(self._file.readinto(buffer))


@lru_cache(maxsize=1)  # A file is opened once to be recognised, and again to be read.
def _encoding_in(path: Path, *version: int) -> str:
    with ExitStack() as opened:
        return encoding_of(io.BufferedReader(_Unpacked(path, opened)).read(ENCODING_BYTES))


@contextmanager
def open_text(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[TextIO]:
    with ExitStack() as opened:
        encoding = encoding or _encoding_in(path, path.stat().st_ctime_ns, path.stat().st_size)
        file = io.BufferedReader(_Unpacked(path, opened), SAMPLE_BYTES)
        try:
            yield opened.enter_context(io.TextIOWrapper(file, encoding, errors, ""))
        except UnicodeError as error:
            raise InputError(
                f"it is not all {encoding} ({error}). Save it as UTF-8, or name its encoding, as "
                "in `data.encoding: cp1252`."
            ) from None


def _note_encoding(encoding: str, writer: DecodedFileWriter) -> None:
    if writer.settings.encoding or encoding.startswith("utf-8"):
        return
    text = f"it is read as {encoding}. If names look wrong, set data.encoding."
    if (keep := writer.settings.keep or "") != keep.encode(encoding, "ignore").decode(encoding):
        raise InputError(f"data.keep has letters that no cell could hold, since {text}")
    writer.note("warning" if encoding == "cp1252" else "info", "encoding", text)


def sample_of(path: Path, encoding: str | None) -> str:
    """The start of the text, or nothing if the file is not text."""
    with open_text(path, encoding, "replace") as stream:
        sample = stream.read(SAMPLE_BYTES)
        for _ in range(SAMPLE_LINES - sample.count("\n") - sample.count("\r")):
            sample += stream.readline(max(0, LONGEST_SAMPLE - len(sample)))
        sample += stream.readline(max(0, LONGEST_SAMPLE - len(sample)))
    head = re.sub("\0\0\0\0+", "", sample[:4096]).rstrip("\0")  # Quicker than `{4,}`.
    controls = len(re.findall("[\0-\x08\x0e-\x19]", head))
    return "" if controls > max(2, len(head) / 200) else sample


def texts_of(stream: TextIO, writer: DecodedFileWriter, size: int) -> Iterator[str]:
    """Whole lines, about `size` characters at a time. A small archive may pass the limits."""
    _note_encoding(stream.encoding, writer)
    # Where UTF-8 and Windows-1252 were joined, data.keep would miss its text in one of the two.
    accents = {letter for letter in writer.settings.keep or "" if not letter.isascii()}
    garbled = [each.encode().decode("cp1252", "replace") for each in accents]
    total = 0
    while text := stream.read(size):
        text += (rest := stream.readline(LONGEST_LINE))
        writer.reserve_text(total := total + len(text))
        if len(rest) == LONGEST_LINE:
            raise InputError(f"a line is longer than {LONGEST_LINE:,} characters.")
        if stream.encoding == "cp1252" and any(each in text for each in garbled):
            raise InputError("it is partly UTF-8 and partly Windows-1252. Save all of it as UTF-8.")
        yield text


def lines_of(stream: TextIO, writer: DecodedFileWriter) -> Iterator[str]:
    for text in texts_of(stream, writer, SAMPLE_BYTES):
        yield from io.StringIO(text, newline="")
