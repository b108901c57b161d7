"""The ONNX file of a checkpoint that has none. A child process makes it, since that takes torch."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rlpipe.errors import InputError, RlpipeError
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.processes import run_module
from rlpipe.store import disk

logger = logging.getLogger(__name__)


def exported(pipeline: str, overrides: Sequence[str], checkpoint: Path, weights: str) -> bytes:
    """`weights` is the checkpoint's SHA-256, under which this machine keeps the result."""
    kept = disk.cache_folder() / "exports" / f"{weights}.onnx"
    with suppress(OSError, InputError):
        ExportedPolicy(content := kept.read_bytes())  # It checks its own checksum.
        return content
    logger.info("Exporting policy %s, which has no ONNX file in the store.", weights[:12])
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
        out = Path(scratch, "policy.onnx")
        options = [f"--from={checkpoint}", f"--out={out}", *(f"--set={each}" for each in overrides)]
        if (said := run_module("rlpipe", "export", pipeline, *options)) is not None:
            cause = said.rpartition("Error: ")[2].strip()[-500:]
            raise RlpipeError(
                f"The policy could not be exported here: {cause} With `export.onnx` set, "
                "`rlpipe run` stores the champion's ONNX file."
            )
        content = out.read_bytes()
    with suppress(OSError):
        disk.write_whole(kept, content)
    return content
