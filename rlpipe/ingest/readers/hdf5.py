"""HDF5 files, opened so that they cannot make us read any other file."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any

from rlpipe.errors import InputError
from rlpipe.ingest.errors import IncompleteLogError

MOST_LINKS = 16


def is_hdf5(path: Path) -> bool:
    import h5py

    with path.open("rb") as file:
        return file.read(8) == b"\x89HDF\r\n\x1a\n" or bool(h5py.is_hdf5(path))


@contextmanager
def open_hdf5(path: Path, folder: Path | None = None) -> Iterator["Group"]:
    """Links to other files are followed only inside `folder`."""
    with ExitStack() as opened:
        files = _Files(folder, opened)
        try:
            yield Group(files.open(path), files)
        except (OSError, RuntimeError) as error:
            if (
                isinstance(error, OSError)
                and error.errno
                and not isinstance(error, BlockingIOError)
            ):
                raise
            raise IncompleteLogError(
                f"the HDF5 file is cut short, damaged or still open for writing ({error})."
            ) from None


class _Files:
    def __init__(self, folder: Path | None, opened: ExitStack) -> None:
        self.folder = folder
        self._opened = opened
        self._files: dict[Path, Any] = {}

    def open(self, path: Path) -> Any:
        import h5py

        if path not in self._files:
            self._files[path] = self._opened.enter_context(h5py.File(path, "r"))
        return self._files[path]


class Group(Mapping[str, Any]):
    """Maps names to groups and datasets. h5py would follow every link in silence."""

    def __init__(self, group: Any, files: _Files) -> None:
        self._group = group
        self._files = files
        self.attributes = group.attrs

    def __iter__(self) -> Iterator[str]:
        yield from self._group

    def __len__(self) -> int:
        return len(self._group)

    def __contains__(self, name: object) -> bool:
        return bool(self._group.id.links.exists(str(name).encode()))

    def __getitem__(self, name: str) -> Any:
        import h5py

        if name not in self:
            raise KeyError(name)
        found = self._follow(self._group, name, MOST_LINKS)
        if isinstance(found, h5py.Group):
            return Group(found, self._files)
        if not isinstance(found, h5py.Dataset) or found.shape is None:
            raise InputError(f"{name} holds no array.")
        if found.external or found.is_virtual:
            raise InputError(
                f"{name} keeps its values in other files (external storage or a virtual dataset), "
                "which are never read. Copy them into the file itself."
            )
        return found

    def _follow(self, node: Any, route: str, allowance: int) -> Any:
        import h5py

        node = node.file if route.startswith("/") else node
        for name in (name for name in route.split("/") if name not in ("", ".")):
            link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
            if link is None or not allowance:
                raise InputError(f"the link to {route} leads nowhere.")
            if isinstance(link, h5py.SoftLink):
                node = self._follow(node, link.path, allowance - 1)
            elif isinstance(link, h5py.ExternalLink):
                target = (Path(node.file.filename).parent / link.filename).resolve()
                folder = self._files.folder
                if not folder or target.parent != folder.resolve() or not target.is_file():
                    raise InputError(
                        f"{name} is a link to {link.filename}, which is not a file of this dataset "
                        "and is never read. Copy its contents into the file itself."
                    )
                node = self._follow(self._files.open(target), link.path, allowance - 1)
            else:
                node = node[name]
        return node


def check_written(dataset: Any, name: str) -> None:
    """HDF5 gives zeros for what was never written."""
    if not dataset.size:
        return
    if dataset.chunks:
        sizes = zip(dataset.shape, dataset.chunks, strict=True)
        whole = dataset.id.get_num_chunks() >= prod(-(-size // chunk) for size, chunk in sizes)
    else:
        whole = dataset.id.get_storage_size() > 0
    if not whole:
        raise IncompleteLogError(
            f"{name} has room for {len(dataset):,} rows, but not all of them were written."
        )
