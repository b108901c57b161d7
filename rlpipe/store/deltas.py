"""Keeping an artifact as its difference from a later one, and bringing its files back."""

import mmap
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from rlpipe.store import disk
from rlpipe.store.artifact import Artifact, Manifest, check_file
from rlpipe.store.documents import DamagedError, Document

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

INDEX, FRAMES = "delta.json", "delta.zst"

_PIECE = 2**25
"""A file is compressed in pieces of this size, each against twice as much of the later file."""
_LANDMARK = 4096
_LARGEST = 2**28
_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.enable_long_distance_matching: True,
    zstd.CompressionParameter.window_log: 27,
    zstd.CompressionParameter.checksum_flag: True,
}


class Piece(BaseModel):
    start: int
    stop: int
    """Where its zstd frame lies in `FRAMES`."""
    base: tuple[int, int]
    """The range of the base's file that is the frame's prefix."""


class Delta(Document):
    base: str
    """The later artifact, as `stage/identity`. Each file refers to its namesake there."""
    files: dict[str, list[Piece]]


def difference(old: Artifact, base: Artifact) -> tuple[Delta, bytes] | None:
    """None if the two have so little in common that a quarter of `old` or more would remain."""
    sizes = {name: (old.path / name).stat().st_size for name in old.manifest.files}
    limit = min(sum(sizes.values()) // 4, _LARGEST)
    delta, frames = Delta(base=base.reference, files={name: [] for name in sizes}), bytearray()
    for name, pieces in delta.files.items():
        with (old.path / name).open("rb") as file, _mapped(base.path / name) as later:
            at = 0
            while content := file.read(_PIECE):
                at = max(at, later.find(content[:_LANDMARK], at))
                prefix = later[at : at + 2 * _PIECE]
                frame = zstd.compress(content, options=_OPTIONS, zstd_dict=_dictionary(prefix))
                start = len(frames)
                frames += frame
                if len(frames) > limit:
                    return None
                if zstd.decompress(frame, _dictionary(prefix)) != content:
                    return None  # The original is about to go, so nothing is taken on trust.
                pieces.append(Piece(start=start, stop=len(frames), base=(at, at + len(prefix))))
    return delta, bytes(frames)


def restore(manifest: Manifest, chain: list[tuple[Delta, Path]], base: Path, out: Path) -> None:
    """Write an artifact's files into `out`. Its own delta is first in `chain`, then its base's."""
    disk.make_folder(out)
    for name, sha256 in manifest.files.items():
        with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
            later, step = base / name, Path(scratch, "step")
            for delta, frames in reversed(chain):
                _apply(delta.files.get(name, []), frames, later, step)
                later = step.replace(Path(scratch, "later"))
            check_file(later, sha256, f"{out / name}, as restored,")
            disk.sync(later)
            disk.move(later, out / name)


def _apply(pieces: list[Piece], frames: Path, base: Path, out: Path) -> None:
    with _mapped(frames) as packed, _mapped(base) as later, out.open("wb") as file:
        for piece in pieces:
            prefix = _dictionary(later[slice(*piece.base)])
            try:
                file.write(zstd.decompress(packed[piece.start : piece.stop], prefix))
            except zstd.ZstdError:
                raise DamagedError(f"{frames} is damaged, or its base has changed.") from None


def _dictionary(prefix: bytes) -> tuple[zstd.ZstdDict, int] | None:
    return zstd.ZstdDict(prefix, is_raw=True).as_prefix if len(prefix) >= 8 else None


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    if not path.is_file() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
