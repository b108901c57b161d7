"""From the files that were found to logs in order."""

from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.data import readers
from rlpipe.data.errors import IncompleteLogError, LogChangedError, NotALogError
from rlpipe.data.findings import Findings, Place
from rlpipe.data.log import Log
from rlpipe.data.part import Part, PartWriter
from rlpipe.data.sources import Source
from rlpipe.errors import InputError


def decode(source: Source, data: DataSettings, path: Path, spent: int = 0) -> Part:
    """Read one source into records at `path`. Other parts have taken `spent` bytes."""
    writer = PartWriter(path, data, spent)
    try:
        readers.read(source.path, writer)
        if not writer.header.rows:
            raise IncompleteLogError("it holds no steps.")
    except PermissionError as error:
        raise InputError(f"{source.label}: cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise type(error)(f"{source.label}: {error}") from None
    finally:
        if source.changed():
            raise LogChangedError(
                f"{source.label} changed while it was being read. Run again once it is complete."
            )
    return Part(source.label, writer.header, path)


def read_logs(
    sources: list[Source], data: DataSettings, scratch: Path, findings: Findings
) -> list[Log]:
    parts: list[Part] = []
    others: list[NotALogError] = []
    spent = 0
    for number, source in enumerate(sources):
        try:
            part = decode(source, data, scratch / f"{number}.records", spent)
        except NotALogError as error:
            if source.named:
                raise
            others.append(error)
            findings.add("warning", "not-a-log", f"Passed over {error}")
            continue
        spent += part.header.rows * part.dtype.itemsize
        parts.append(part)
        for level, kind, text in part.header.notes:
            findings.add(level, kind, text, Place(file=part.label))
    if not parts:
        raise others[0]
    return [Log.of(part) for part in parts]
