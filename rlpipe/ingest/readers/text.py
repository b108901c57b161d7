"""Text files, whatever their compression and encoding."""

import codecs
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import IncompleteLogError

SAMPLE_BYTES = 1 << 18
LONGEST_LINE = 1 << 28
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """A file that starts as ASCII may show only later that it is not UTF-8."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("rlpipe-windows", _as_windows_text)


def _unpacked(path: Path, opened: ExitStack) -> Any:
    # Without the file's name, xopen goes by its content.
    file = opened.enter_context(os.fdopen(os.open(path, os.O_RDONLY), "rb"))
    if file.peek(4).startswith(b"PK\x03\x04"):
        archive = opened.enter_context(zipfile.ZipFile(file))
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) == 1:
            return archive.open(names[0])
        file.seek(0)
    return opened.enter_context(xopen(file, "rb", threads=0))


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with ExitStack() as opened:
        try:
            encoding = _encoding(_unpacked(path, opened).read(4096))
            errors = "rlpipe-windows" if encoding == "utf-8-sig" else "replace"
            stream = io.TextIOWrapper(_unpacked(path, opened), encoding, errors, newline="")
            yield opened.enter_context(stream)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise IncompleteLogError(f"the file is cut short or damaged ({error}).") from None


def _encoding(head: bytes) -> str:
    if marked := next((name for mark, name in MARKS if head.startswith(mark)), None):
        return marked
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 10 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def sample_of(path: Path) -> str:
    """The start of the text, or nothing if the file is not text."""
    with open_text(path) as stream:
        sample = stream.read(SAMPLE_BYTES)
    head = sample[:4096].rstrip("\0")
    controls = sum(letter < "\t" or "\r" < letter < "\x1a" for letter in head)
    return "" if controls > len(head) / 200 else sample


def lines_of(stream: IO[str], part: DecodedFileWriter) -> Iterator[str]:
    """Within the size limit, which a small compressed file can pass."""
    size = checked = 0
    while line := stream.readline(LONGEST_LINE):
        size += len(line)
        if size - checked > 1 << 20:
            part.reserve_text(checked := size)
            if len(line) == LONGEST_LINE:
                raise InputError(f"a line is longer than {LONGEST_LINE:,} characters.")
        yield line
