"""A file's checksum inside the file: the SHA-256 of its bytes with `BLANK` in its own place."""

from hashlib import sha256

from rlpipe.errors import InputError

BLANK = "sha256:" + "0" * 64


def sealed(content: bytes) -> bytes:
    """`content` holds `BLANK` somewhere in its metadata."""
    return content.replace(BLANK.encode(), _digest(content).encode(), 1)


def check_seal(content: bytes, seal: str, what: object) -> None:
    if _digest(content.replace(seal.encode(), BLANK.encode(), 1)) != seal:
        raise InputError(f"{what} is damaged: it does not match its checksum.")


def _digest(content: bytes) -> str:
    return f"sha256:{sha256(content).hexdigest()}"
