"""HDF5 files, opened so that they cannot make us read any other file."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any

from rlpipe.errors import IncompleteLogError, InputError, as_damage

MOST_LINKS = 16


def is_hdf5(path: Path) -> bool:
    import h5py

    with path.open("rb") as file:
        return file.read(8) == b"\x89HDF\r\n\x1a\n" or bool(h5py.is_hdf5(path))


@contextmanager
def open_hdf5(path: Path, folder: Path | None = None) -> Iterator["Group"]:
    """Links to other files are followed only inside `folder`."""
    import h5py

    what = "the HDF5 file, unless it is still open for writing,"
    with as_damage(OSError, RuntimeError, what=what), ExitStack() as opened:
        open_file = functools.cache(lambda file: opened.enter_context(h5py.File(file, "r")))
        yield Group(open_file(path), open_file, folder)


class Group(Mapping[str, Any]):
    """Maps names to groups and datasets. h5py would follow every link in silence."""

    def __init__(self, group: Any, open_file: Callable[[Path], Any], folder: Path | None) -> None:
        self._group, self._open, self._folder = group, open_file, folder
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
            return Group(found, self._open, self._folder)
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
                inside = self._folder and target.parent == self._folder.resolve()
                if not (inside and target.is_file()):
                    raise InputError(
                        f"{name} is a link to {link.filename}, which is not a file of this dataset "
                        "and is never read. Copy its contents into the file itself."
                    )
                node = self._follow(self._open(target), link.path, allowance - 1)
            else:
                node = node[name]
        return node


def check_written(dataset: Any, name: str) -> None:
    """HDF5 gives zeros for what was never written. Any other array passes."""
    if not (hasattr(dataset, "chunks") and dataset.size):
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
