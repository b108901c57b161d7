"""From the files that were found to logs in order."""

from collections.abc import Mapping
from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError
from rlpipe.ingest import readers
from rlpipe.ingest.cache import DecodedFiles
from rlpipe.ingest.decoded import DecodedFile, DecodedFileWriter, check_size
from rlpipe.ingest.errors import IncompleteLogError, LogChangedError, NotALogError
from rlpipe.ingest.findings import Findings, Place
from rlpipe.ingest.log import Log
from rlpipe.ingest.sources import Source
from rlpipe.ingest.tables.arrange import arrange
from rlpipe.ingest.tables.expression import expressions_of
from rlpipe.ingest.tables.merge import merge, signature
from rlpipe.progress import Progress, silent

FOR_TABLES = {"columns", "reward", "terminal", "grid", "hold", "max_gap", "decimal", "time_format"}


def read_logs(
    sources: list[Source],
    data: DataSettings,
    scratch: Path,
    findings: Findings,
    remembered: Mapping[Path, str] | None = None,
    progress: Progress = silent,
) -> list[Log]:
    """`remembered` has the content digest of each source that should go through the cache."""
    expressions_of(data.reward, data.terminal)  # A mistake there is found before any reading.
    cache = DecodedFiles(data)
    groups: dict[object, list[DecodedFile]] = {}
    passed_over: list[InputError] = []
    spent = 0
    for number, source in enumerate(sources):
        content = (remembered or {}).get(source.path)
        if not (decoded := cache.find(content, source.label) if content else None):
            try:
                decoded = _decode(source, data, scratch / f"{number}.records", spent)
            except NotALogError as error:
                if source.named:
                    raise
                passed_over.append(error)
                findings.add("warning", "not-a-log", f"Passed over {error}")
                continue
            if content:
                cache.keep(content, decoded)
        check_size(spent := spent + decoded.header.rows * decoded.dtype.itemsize, data)
        groups.setdefault(signature(decoded.header) if decoded.header.table else number, []).append(
            decoded
        )
        for level, kind, text in decoded.header.notes:
            findings.add(level, kind, text, Place(file=decoded.label))
        if len(sources) > 1:
            progress("read logs", number + 1, len(sources))
    if not groups:
        raise passed_over[0]
    logs = [merge(members, scratch / f"{n}.merged") for n, members in enumerate(groups.values())]
    unused = sorted(FOR_TABLES & data.for_identity().keys())
    for number, log in enumerate(logs):
        if log.header.table:
            arrange(log, data, scratch / f"{number}.arranged", findings)
        elif unused and not log.header.checked:
            text = f"it is not a table, so data.{' and data.'.join(unused)} does not apply to it."
            findings.add("warning", "not-a-table", text, log.place())
    return logs


def _decode(source: Source, data: DataSettings, path: Path, spent: int) -> DecodedFile:
    writer = DecodedFileWriter(path, data, spent)
    try:
        readers.read(source.path, writer)
        if not writer.header.rows:
            raise NotALogError("it holds no steps.")
    except IncompleteLogError as error:
        raise IncompleteLogError(f"{source.label}: {error}", source.path) from None
    except InputError as error:
        raise type(error)(f"{source.label}: {error}") from None
    except PermissionError as error:
        raise InputError(f"{source.label}: cannot be read: {error.strerror}.") from None
    finally:
        if source.changed():
            raise LogChangedError.of(source.label)
    return DecodedFile(source.label, writer.header, path)
