"""From the files that were found to logs in order."""

from collections.abc import Mapping
from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError, NotALogError
from rlpipe.formulas.expression import expressions_of
from rlpipe.ingest import readers
from rlpipe.ingest.cache import DecodedFiles
from rlpipe.ingest.decoded import DecodedFile, DecodedFileWriter, check_size
from rlpipe.ingest.findings import Findings, Place
from rlpipe.ingest.log import Log
from rlpipe.ingest.names import names_of_file
from rlpipe.ingest.sources import Source
from rlpipe.ingest.tables.arrange import arrange
from rlpipe.ingest.tables.covered import drop_covered
from rlpipe.ingest.tables.merge import merge, signature
from rlpipe.progress import Progress, silent

FOR_TABLES = {"columns", "reward", "terminal", "keep", "missing_values", "grid", "hold", "max_gap"}
FOR_TABLES |= {"decimal", "time_format", "timezone"}


def read_logs(
    sources: list[Source],
    data: DataSettings,
    scratch: Path,
    findings: Findings,
    remembered: Mapping[Path, str] | None = None,
    progress: Progress = silent,
) -> list[Log]:
    """`remembered` has the content digest of each source that should go through the cache."""
    expressions_of(data)  # A mistake there is found before any reading.
    passed_over: list[InputError] = []

    def pass_over(error: InputError, named: bool) -> None:
        if named:
            raise error
        passed_over.append(error)
        findings.add("warning", "not-a-log", f"Passed over {error}")

    cache = DecodedFiles(data, scratch)
    groups: dict[object, list[DecodedFile]] = {}
    spent = 0
    for number, source in enumerate(sources):
        content = (remembered or {}).get(source.path)
        if cached := cache.find(content, source) if content else None:
            files = [cached]
        else:
            try:
                writer = DecodedFileWriter(scratch / f"{number}.records", data, spent)
                writer.one_of_several = len(sources) > 1
                files = decode(source, writer)
            except NotALogError as error:
                pass_over(error, source.named)
                continue
            # Images would double the room that a log takes.
            whole = files[0].label == source.label
            if content and whole and not files[0].header.observation.images:
                cache.keep(content, source, files[0])
        for decoded in files:
            row_bytes = decoded.dtype.itemsize + decoded.header.observation.pixels
            check_size(spent := spent + decoded.header.rows * row_bytes, data)
            _report(decoded, findings)
            key = signature(decoded.header) if decoded.header.table else number
            groups.setdefault(key, []).append(decoded)
        if len(sources) > 1:
            progress("read logs", number + 1, len(sources))
    logs = []
    named = {source.label for source in sources if source.named}
    for number, members in enumerate(groups.values()):
        log = Log(*merge(members, scratch / f"{number}.merged"), data, findings)
        try:
            logs.append(_in_order(log, scratch / f"{number}.arranged"))
        except NotALogError as error:
            pass_over(error, members[0].label in named)
        except InputError as error:
            if "tag" not in log or "no column" not in str(error):
                raise
            raise InputError(f"{error}{_why_not_joined(members, groups, passed_over)}") from None
    if not logs:
        raise passed_over[0]
    formulas = [f"data.{name}" for name in expressions_of(data)]
    if formulas and not any(log.header.table or log.header.checked for log in logs):
        raise InputError(
            f"{logs[0].place()}: {formulas[0]} does not fit this log, and would change nothing. "
            "Leave it out, or use it on the table that `rlpipe convert` writes."
        )
    if not any(map(len, logs)):
        raise InputError(f"{logs[0].place()}: {findings.why_nothing_is_left()}")
    drop_covered([log for log in logs if len(log)])
    findings.rows_of_emptied_logs += sum(log.rows_read for log in logs if not len(log))
    return [log for log in logs if len(log)]


def _why_not_joined(
    members: list[DecodedFile], groups: dict[object, list[DecodedFile]], others: list[InputError]
) -> str:
    apart = [each[0].label for each in groups.values() if each is not members]
    if apart:
        return f" It is not joined with {apart[0]}, which has another layout or kind of time."
    return f" Passed over {others[0]}" if others else ""


def _report(decoded: DecodedFile, findings: Findings) -> None:
    for level, kind, text in decoded.header.notes:
        findings.add(level, kind, text, Place(file=decoded.label))
    findings.dropped.update(decoded.header.dropped)
    findings.passed_over.update(decoded.header.passed_over)


def _in_order(log: Log, scratch: Path) -> Log:
    if "tag" in log:
        from rlpipe.ingest.tables.pivot import Pivot

        log = Pivot(log, scratch.with_suffix(".pivoted")).run()
    if log.header.table and log.header.checked:  # Its reader applied `keep`, and no step is lost.
        log.data = log.data.changed(keep=None, grid=None, max_gap=None, clock=False)
    if log.header.table:
        arrange(log, scratch)
    elif not log.header.checked and (unused := sorted(FOR_TABLES & log.data.for_identity().keys())):
        text = f"it is not a table, so data.{' and data.'.join(unused)} does not apply to it."
        log.note("warning", "not-a-table", text)
    return log


def decode(source: Source, writer: DecodedFileWriter) -> list[DecodedFile]:
    writer.names = names_of_file(source.path)
    with source.being_read():
        readers.read(source.path, writer)
        if not writer.parts():
            damage = [text for _, kind, text in writer.header.notes if kind == "bad-rows"]
            raise InputError(damage[0]) if damage else NotALogError("it holds no steps.")
    return [
        DecodedFile(", ".join(filter(None, (source.label, each.name))), each.header, each.path)
        for each in writer.parts()
    ]
