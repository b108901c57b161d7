"""Independent random streams, each named by what it is for."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on every part, and is the same on every machine."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def training_reset_seed(*parts: object) -> int:
    """An even seed of 31 bits, which any simulator takes. Validation's are odd."""
    return derive_seed(*parts) % 2**30 * 2
