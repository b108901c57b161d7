"""A reader for each log format. A new format is a new module, and an entry in a list here.

Each has `read(path, writer)`. One for files also has `recognises(probe)`, and one for folders has
`members(folder)`: the files that make up the dataset, or none if the folder is not one.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from rlpipe.errors import NotALogError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.probe import Probe

# The first that recognises a file reads it, so the general ones come last.
FILE_READERS = (
    "matlab minari d3rlpy hdf5_arrays npz arrow workbook service labview rllib json_lines delimited"
)
FOLDER_READERS = "minari rlpipe_dataset lerobot torchrl_buffer"


def _readers(names: str) -> Iterator[ModuleType]:
    """Each is imported only when it is reached, since some of their libraries are slow to load."""
    return (import_module(f"{__name__}.{name}") for name in names.split())


def files_of_dataset(folder: Path) -> list[Path]:
    return next(filter(None, (each.members(folder) for each in _readers(FOLDER_READERS))), [])


def read(path: Path, writer: DecodedFileWriter) -> None:
    if path.is_dir():
        next(each for each in _readers(FOLDER_READERS) if each.members(path)).read(path, writer)
        return
    probe = Probe(path, writer.settings.encoding)
    if not (reader := next((r for r in _readers(FILE_READERS) if r.recognises(probe)), None)):
        raise NotALogError(probe.what_else())
    reader.read(path, writer)
