"""A module for each log format, with `read(path, writer)`.

`probe.format_of` names the one for a file. One for folders is listed here, and also has
`members(folder)`: the files that make up the dataset, or none if the folder is not one.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.probe import format_of

FOLDER_READERS = ("minari", "rlpipe_dataset", "lerobot", "torchrl_buffer")


def _reader(name: str) -> ModuleType:
    """Each is imported only when it is needed, since some of their libraries are slow to load."""
    return import_module(f"{__name__}.{name}")


def files_of_dataset(folder: Path) -> list[Path]:
    return next(filter(None, (_reader(name).members(folder) for name in FOLDER_READERS)), [])


def read(path: Path, writer: DecodedFileWriter) -> None:
    if path.is_dir():
        name = next(name for name in FOLDER_READERS if _reader(name).members(path))
    else:
        name = format_of(path, writer.settings.encoding)
    _reader(name).read(path, writer)
