"""Finding the logs that `data.path` names."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rlpipe.config.base import is_url
from rlpipe.config.data import FileSettings
from rlpipe.data.dataset import Dataset
from rlpipe.data.service_log import being_written
from rlpipe.errors import IncompleteLogError, InputError, LogChangedError, NoLogsError
from rlpipe.formulas.columns import in_natural_order
from rlpipe.ingest.readers import files_of_dataset
from rlpipe.store.deltas import INDEX
from rlpipe.store.remote import file_system, mirror
from rlpipe.store.secrets import redact
from rlpipe.store.store import ARTIFACTS, open_store

Stamp = tuple[int, int, int, int]
PASSED_OVER = re.compile(
    r"^([._~]|readme|licen[cs]e|namespace_metadata\.json$)"
    r"|(~|\.(part|partial|tmp|temp|crdownload|filepart|lock|crc|md|ya?ml|py|png|html|pdf))$",
    re.IGNORECASE,
)
"""Names in a folder that are not logs, or not yet."""


def stamp_of(path: Path) -> Stamp | None:
    """It differs after any write, even one that restores the size and the date."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@dataclass
class Source:
    """A file, or a folder that is one dataset, as it was when it was found."""

    path: Path
    label: str
    named: bool
    """The user named it, and did not merely name a folder or pattern that holds it."""
    stamps: dict[Path, Stamp | None] = field(init=False)

    def __post_init__(self) -> None:
        self.stamps = self._look()

    def _look(self) -> dict[Path, Stamp | None]:
        files = files_of_dataset(self.path) if self.path.is_dir() else [self.path]
        return {file: stamp_of(file) for file in files or []}

    def changed(self) -> bool:
        return self._look() != self.stamps

    @contextmanager
    def being_read(self) -> Iterator[None]:
        """Errors inside name it. If it changes meanwhile, that is the error."""
        try:
            yield
        except IncompleteLogError as error:
            raise IncompleteLogError(f"{self.label}: {error}", self.path) from None
        except InputError as error:
            raise type(error)(f"{self.label}: {error}") from None
        except PermissionError as error:
            raise InputError(f"{self.label}: cannot be read: {error.strerror}.") from None
        finally:
            if self.changed():
                raise LogChangedError.of(self.label)

    @property
    def modified(self) -> float:
        return max((stamp[1] for stamp in self.stamps.values() if stamp), default=0) / 1e9


@dataclass(frozen=True)
class Logs:
    files: list[Source]
    experience: list[Source] = field(default_factory=list)
    """Earlier fine-tunings' frames, which join the log whatever the window is."""
    contents: Mapping[Path, str] = field(default_factory=dict)
    """The digests of the files whose decoded form is worth remembering."""
    period: Callable[[Dataset], float | None] | None = None
    """Given the dataset as it was logged, a slower period to put it on, if any."""
    clock: bool | Literal["auto"] = "auto"
    """What `data.clock: auto` must come to, for the sake of a policy that is there already."""


def find_sources(data: FileSettings, store: Path | None = None) -> list[Source]:
    """In the order of `data.path`, and by name within a folder or pattern. `store` is skipped."""
    found: dict[Path, Source] = {}
    empty = []
    for location in data.locations:
        try:
            sources = list(_sources_at(location, data, store))
        except OSError as error:
            raise InputError(
                f"data.path: cannot read {error.filename}: {error.strerror}."
            ) from None
        for source in sources:
            found.setdefault(source.path.resolve(), source)
        if not sources:
            empty.append(redact(data.resolve(location)))
    if not found:
        raise NoLogsError(f"data.path: there is no log in {' or '.join(empty)}.")
    return list(found.values())


def within_days(sources: list[Source], days: float | None) -> list[Source]:
    """Counted back from the newest file and not from now, so the clock alone changes nothing."""
    newest = max(source.modified for source in sources)
    return [each for each in sources if days is None or each.modified > newest - days * 86400]


def _sources_at(location: str, data: FileSettings, store: Path | None) -> Iterator[Source]:
    resolved = data.resolve(location)
    if is_url(resolved):
        file_system(resolved)  # It refuses a wrong URL, so that what remains is an empty one.
        try:
            resolved = location = mirror(resolved)
        except InputError:
            return
    path = Path(resolved)
    if path.exists():
        yield from _sources_in(path, path.parent, store, named=True)
    elif glob.has_magic(location):
        # The pipeline's own folder may have brackets in its name.
        root = Path(data.resolve("."))
        matches = glob.glob(os.path.expanduser(location), root_dir=root, recursive=True)  # noqa: PTH207, PTH111
        paths = [root / match for match in sorted(matches, key=in_natural_order)]
        base = Path(os.path.commonpath([match.parent for match in paths] or [root]))
        covered: set[Path] = set()
        for match in paths:
            if not PASSED_OVER.search(match.name) and covered.isdisjoint(match.parents):
                covered.add(match)
                yield from _sources_in(match, base, store, named=False)
    else:
        root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
        is_id = re.fullmatch(r"(\w[\w-]*/)*\w[\w-]*-v\d+", location)
        if not (is_id and (root / location).is_dir()):
            also = (
                f", nor is it a Minari dataset in {root}. Nothing is downloaded: `minari download "
                f"{location}` fetches it, and MINARI_DATASETS_PATH names another folder"
            )
            raise NoLogsError(f"data.path: {path} does not exist{also if is_id else ''}.")
        yield from _sources_in(root / location, root, store, named=True)


def _sources_in(path: Path, base: Path, store: Path | None, named: bool) -> Iterator[Source]:
    if (
        path.is_dir()
        and (path / INDEX).is_file()
        and path.resolve().parent.parent.name == ARTIFACTS
    ):
        # The store keeps this dataset as its difference from a later one, and can bring it back.
        folder = path.resolve()
        open_store(str(folder.parents[2])).get(f"{folder.parent.name}/{folder.name}")
    if path.name == "main_data.hdf5" and files_of_dataset(path.parent):
        path, base = path.parent, min(base, path.parent.parent, key=lambda each: len(each.parts))
    label = os.fsencode(path.relative_to(base).as_posix()).decode(errors="replace")
    if not path.is_dir():
        if being_written(path):
            return
        if path.is_file():
            yield Source(path, label, named)
        elif named:
            raise InputError(f"data.path: {path} is not a regular file. Save the log to one first.")
    elif files_of_dataset(path):
        yield Source(path, label, named)
    elif named or not (store and path.resolve() == store.resolve()):
        for child in sorted(path.iterdir(), key=lambda each: in_natural_order(each.name)):
            loops = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not PASSED_OVER.search(child.name) and not loops:
                yield from _sources_in(child, base, store, named=False)


def still_being_written(sources: list[Source], seconds: float) -> list[Source]:
    """Those that change before they are `seconds` old, or that a process here is writing to."""
    newest = max(source.modified for source in sources)
    time.sleep(min(seconds, max(0.0, newest + seconds - time.time())))
    written = _open_for_writing({file.resolve() for each in sources for file in each.stamps})
    return [
        source
        for source in sources
        if source.changed() or any(file.resolve() in written for file in source.stamps)
    ]


def _open_for_writing(files: set[Path]) -> set[Path]:
    """It finds a writer that has paused, on Linux and among the processes that we may see."""
    found = set()
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            for descriptor in descriptors.iterdir():
                with suppress(OSError):
                    target = descriptor.readlink()
                    if target in files and descriptor.lstat().st_mode & 0o200:
                        found.add(target)
    return found
