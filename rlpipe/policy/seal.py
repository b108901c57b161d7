"""Checksums of policy files.

A sealed file holds its own: the SHA-256 of its bytes with `BLANK` in that place. A checkpoint of
format 1 has none, since its bytes are part of later stages' identities, so the store's is used.
"""

import contextlib
import re
from hashlib import sha256
from pathlib import Path

from rlpipe.errors import InputError, StoreError

BLANK = "sha256:" + "0" * 64
_CHAMPION = re.compile(r"/versions/\d+-([0-9a-f]{12})/policy\.safetensors$")


def sealed(content: bytes) -> bytes:
    """`content` holds `BLANK` somewhere in its metadata."""
    return content.replace(BLANK.encode(), _digest(content).encode(), 1)


def check_seal(content: bytes, seal: str, what: object) -> None:
    if _digest(content.replace(seal.encode(), BLANK.encode(), 1)) != seal:
        raise InputError(f"{what} is damaged: it does not match its checksum.")


def _digest(content: bytes) -> str:
    return f"sha256:{sha256(content).hexdigest()}"


def check_stored(file: Path) -> None:
    """Against a champion's folder name or a stage's manifest, if the file lies in either."""
    from rlpipe.store.artifact import MANIFEST, Manifest
    from rlpipe.store.documents import checksum, decode

    file, expected = file.resolve(), None
    if version := _CHAMPION.search(file.as_posix()):
        expected = version[1]
    else:
        with contextlib.suppress(OSError, StoreError):  # it is not a stage's folder
            manifest = decode(Manifest, file.with_name(MANIFEST).read_bytes(), MANIFEST)
            expected = manifest.files.get(file.name)
    if expected and not checksum(file).startswith(expected):
        raise InputError(
            f"{file} is damaged: it does not match the store's checksum. Run the pipeline again, "
            "which rebuilds it."
        )
