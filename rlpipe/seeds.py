"""Independent random streams, each named by what it is for."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on every part, and is the same on every machine."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
