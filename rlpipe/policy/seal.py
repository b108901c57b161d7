"""Checksums of policy files.

A sealed file holds its own: the SHA-256 of its bytes with `BLANK` in that place. Files are mapped
and not read, since a language model's may be larger than the free memory.
"""

import contextlib
import json
import re
from hashlib import sha256
from mmap import ACCESS_READ, mmap
from pathlib import Path

from rlpipe.errors import InputError, StoreError
from rlpipe.policy.header import FORMAT, METADATA_KEY, Label
from rlpipe.store.artifact import MANIFEST, Manifest
from rlpipe.store.documents import checksum, decode

BLANK = "sha256:" + "0" * 64
_CHAMPION = re.compile(r"/versions/\d+-([0-9a-f]{12})/policy\.safetensors$")


def _digest(content: bytes | bytearray | mmap, seal: str) -> str:
    start = content.find(seal.encode())
    with memoryview(content) as view:
        digest = sha256(view[:start])
        digest.update(BLANK.encode())
        digest.update(view[start + len(seal) :])
    return f"sha256:{digest.hexdigest()}"


def seal(content: bytearray | mmap) -> None:
    """Put the checksum where the metadata in `content` holds `BLANK`."""
    start = content.find(BLANK.encode())
    content[start : start + len(BLANK)] = _digest(content, BLANK).encode()


def check_seal(content: bytes | mmap, seal: str, what: object) -> None:
    if _digest(content, seal) != seal:
        raise InputError(f"{what} is damaged: it does not match its checksum.")


def unsealed_metadata(header: Label) -> dict[str, str]:
    """For a checkpoint that `seal_checkpoint` then completes."""
    document = json.loads(header.model_dump_json()) | {"format": FORMAT, "checksum": BLANK}
    return {METADATA_KEY: json.dumps(document)}


def seal_checkpoint(file: Path) -> None:
    with file.open("r+b") as opened, mmap(opened.fileno(), 0) as content:
        seal(content)


def check_checkpoint(file: Path, header: Label) -> None:
    if header.checksum or header.format > 1:
        with file.open("rb") as opened, mmap(opened.fileno(), 0, access=ACCESS_READ) as content:
            check_seal(content, header.checksum or "none", file)
    if (expected := _stored_checksum(file.resolve())) and not checksum(file).startswith(expected):
        raise InputError(
            f"{file} is damaged: it does not match the store's checksum. Run the pipeline again, "
            "which rebuilds it."
        )


def _stored_checksum(file: Path) -> str | None:
    """From a champion's folder name or a stage's manifest. Format 1 has no other."""
    if version := _CHAMPION.search(file.as_posix()):
        return version[1]
    with contextlib.suppress(OSError, StoreError):  # it is not a stage's folder
        manifest = decode(Manifest, file.with_name(MANIFEST).read_bytes(), MANIFEST)
        return manifest.files.get(file.name)
    return None
