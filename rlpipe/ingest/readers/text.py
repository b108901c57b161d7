"""Text files, whatever their compression and encoding."""

import io
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from xopen import xopen

from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import IncompleteLogError
from rlpipe.text import encoding_of

SAMPLE_BYTES = 1 << 18
SAMPLE_LINES = 8
LONGEST_SAMPLE = 1 << 24
LONGEST_LINE = 1 << 28
FIRST_ACCENTS = re.compile(rb"[\x01-\x7f]*+[^\r\n\0]+[\r\n]")
"""Up to the end of the first line that is not ASCII. Another program may have appended the rest."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each of xopen's decompressors has errors of its own.
        if isinstance(error, OSError) and error.errno:
            raise
        raise IncompleteLogError(f"the file is cut short or damaged ({error}).") from None


class _Unpacked(io.RawIOBase):
    @_explained()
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
        with _explained():
            return int(self._file.readinto(buffer))


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[io.TextIOWrapper]:
    """Bytes that the encoding lacks are escaped, as in `\\xe4`."""
    with ExitStack() as opened:
        file = io.BufferedReader(_Unpacked(path, opened), SAMPLE_BYTES)
        if encoding is None:
            head = file.peek().split(bytes(8))[0]  # A logger that loses power leaves NULs.
            encoding = encoding_of(first[0] if (first := FIRST_ACCENTS.match(head)) else head)
        try:
            yield opened.enter_context(io.TextIOWrapper(file, encoding, "backslashreplace", ""))
        except UnicodeError as error:
            raise InputError(f"it is not {encoding} ({error}). See data.encoding.") from None


def note_encoding(stream: io.TextIOWrapper, writer: DecodedFileWriter) -> None:
    if not (writer.settings.encoding or stream.encoding.startswith("utf-8")):
        text = f"it is read as {stream.encoding}. If names look wrong, set data.encoding."
        writer.note("warning" if stream.encoding == "cp1252" else "info", "encoding", text)


def sample_of(path: Path, encoding: str | None) -> str:
    """The start of the text, or nothing if the file is not text."""
    with open_text(path, encoding) as stream:
        sample = stream.read(SAMPLE_BYTES)
        for _ in range(SAMPLE_LINES - sample.count("\n") - sample.count("\r")):
            sample += stream.readline(max(0, LONGEST_SAMPLE - len(sample)))
        sample += stream.readline(max(0, LONGEST_SAMPLE - len(sample)))
    head = re.sub("\0\0\0\0+", "", sample[:4096]).rstrip("\0")  # Quicker than `{4,}`.
    controls = len(re.findall("[\0-\x08\x0e-\x19]", head))
    return "" if controls > max(2, len(head) / 200) else sample


def texts_of(stream: io.TextIOWrapper, writer: DecodedFileWriter, size: int) -> Iterator[str]:
    """Whole lines, about `size` characters at a time. A small archive may pass the limits."""
    note_encoding(stream, writer)
    total = 0
    while text := stream.read(size):
        text += (rest := stream.readline(LONGEST_LINE))
        writer.reserve_text(total := total + len(text))
        if len(rest) == LONGEST_LINE:
            raise InputError(f"a line is longer than {LONGEST_LINE:,} characters.")
        yield text


def lines_of(stream: io.TextIOWrapper, writer: DecodedFileWriter) -> Iterator[str]:
    for text in texts_of(stream, writer, SAMPLE_BYTES):
        yield from io.StringIO(text, newline="")
