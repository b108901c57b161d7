"""The `runtime` section."""

import os
from typing import Annotated, Literal

from pydantic import Field

from rlpipe.config.base import NonNegative, PositiveCount, Settings


class RuntimeSettings(Settings):
    """How the work is carried out. Nothing here is part of what identifies a result."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: Literal["auto"] | PositiveCount = "auto"
    """Threads for the networks. `auto` goes by their size and the cores available."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For hidden layers. `auto` is bfloat16 where it is faster and learns as well."""
    kernel: Literal["auto", "blas", "sparse"] = "auto"
    """What computes networks on a CPU. `auto` is `sparse` with AVX2 and widths in steps of 64."""
    compile: Literal["auto"] | bool = "auto"
    """Use `torch.compile`. `auto` does on a CPU, when `sparse` cannot run and the stage is long."""
    checkpoint_seconds: NonNegative | None = None
    """Between a stage's checkpoints. Unless given, 60, or 5 while collecting on a real system."""
    learners: Annotated[PositiveCount, Field(le=256)] = 1
    """Processes that each take a part of every batch."""

    @property
    def torchrun_rank(self) -> int | None:
        """This process's, if `torchrun` started the learners."""
        launched = self.learners > 1 and "TORCHELASTIC_RUN_ID" in os.environ
        return int(os.environ["RANK"]) if launched else None
