"""The ONNX file of a checkpoint that has none. A child process makes it, since that takes torch."""

import logging
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from rlpipe.errors import RlpipeError
from rlpipe.processes import run_module
from rlpipe.store import disk

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exporter:
    pipeline: str
    overrides: Sequence[str] = ()

    def __call__(self, checkpoint: Path, weights: str) -> bytes:
        """`weights` is the checkpoint's SHA-256, under which this machine keeps the result."""
        folder = disk.cache_folder() / "exports" / weights
        with suppress(OSError):
            for file in folder.glob("*.onnx"):
                if sha256(content := file.read_bytes()).hexdigest() == file.stem:
                    return content
        logger.info("Exporting policy %s, which has no ONNX file in the store.", weights[:12])
        content = self._export(checkpoint)
        with suppress(OSError):
            disk.write_whole(folder / f"{sha256(content).hexdigest()}.onnx", content)
        return content

    def _export(self, checkpoint: Path) -> bytes:
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
            out = Path(scratch, "policy.onnx")
            options = [f"--from={checkpoint}", f"--out={out}"]
            options += [f"--set={override}" for override in self.overrides]
            if (said := run_module("rlpipe", "export", self.pipeline, *options)) is not None:
                cause = said.rpartition("Error: ")[2].strip()[-500:]
                raise RlpipeError(
                    f"The policy could not be exported here: {cause} With `export.onnx` set, "
                    "`rlpipe run` stores the champion's ONNX file."
                )
            return out.read_bytes()
