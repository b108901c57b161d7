"""The C files here, compiled into rlpipe's cache when first needed."""

import ctypes
import logging
import os
import platform
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from rlpipe.store.disk import cache_folder, replacing
from rlpipe.store.documents import digest_of
from rlpipe.training.compute.machine import cpu_traits

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
# A compiler that fused products and sums on its own would change bits.
FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd")
AVX2 = ("-mavx2", "-mfma", "-mbmi")
_SHARED = ("-pthread", "-shared", "-fPIC")


def has_avx2() -> bool:
    return {"avx2", "fma", "bmi1"} <= cpu_traits()


def load(source: str, more_flags: Sequence[str] = ()) -> ctypes.CDLL | None:
    """For AVX2 where the processor has it, or else in portable form. None without a compiler."""
    compiler = os.environ.get("CC", "cc").split()
    command = [*compiler, *FLAGS, *(AVX2 if has_avx2() else ()), *more_flags, *_SHARED]
    texts = [file.read_text() for file in [SOURCES / source, *sorted(SOURCES.glob("*.h"))]]
    name = digest_of([command, platform.machine(), platform.libc_ver(), texts])[:20]
    built = cache_folder() / "kernels" / f"{name}.so"
    try:
        if not built.exists():
            with replacing(built) as part:
                files: list[str | Path] = [SOURCES / source, "-o", part, "-lm"]
                subprocess.run([*command, *files], check=True, capture_output=True)
        return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.debug("Going on without %s: %s", source, error)
        return None


def words(*numbers: int) -> bytes:
    """As C reads an array or a structure of 64-bit numbers and addresses."""
    return struct.pack(f"{len(numbers)}q", *numbers)
