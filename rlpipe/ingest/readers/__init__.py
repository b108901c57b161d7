"""A reader for each log format. A new format is a new module, and an entry in a list here."""

from pathlib import Path
from typing import Protocol

from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import NotALogError
from rlpipe.ingest.readers import (
    columnar,
    d3rlpy,
    d4rl,
    delimited,
    json_lines,
    minari,
    npz,
    rllib,
    rlpipe_dataset,
    service,
    workbook,
)
from rlpipe.ingest.readers.probe import Probe


class FileReader(Protocol):
    def recognises(self, probe: Probe) -> bool: ...
    def read(self, path: Path, writer: DecodedFileWriter) -> None: ...


class FolderReader(Protocol):
    def members(self, folder: Path) -> list[Path]:
        """The files that make up the dataset, or none if the folder is not one."""

    def read(self, path: Path, writer: DecodedFileWriter) -> None: ...


# The first that recognises a file reads it, so the general ones come last.
FILE_READERS: tuple[FileReader, ...] = (
    minari,
    d3rlpy,
    d4rl,
    npz,
    columnar,
    workbook,
    service,
    rllib,
    json_lines,
)
FOLDER_READERS: tuple[FolderReader, ...] = (minari, rlpipe_dataset)


def files_of_dataset(folder: Path) -> list[Path]:
    return next(filter(None, (reader.members(folder) for reader in FOLDER_READERS)), [])


def read(path: Path, writer: DecodedFileWriter) -> None:
    if path.is_dir():
        next(reader for reader in FOLDER_READERS if reader.members(path)).read(path, writer)
        return
    probe = Probe(path, writer.settings.encoding)
    if reader := next((reader for reader in FILE_READERS if reader.recognises(probe)), None):
        reader.read(path, writer)
    elif probe.text.strip():  # Any other text may be a table.
        delimited.read(path, probe.text, writer)
    else:
        raise NotALogError(probe.what_else())
