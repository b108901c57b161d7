"""The `runtime` section."""

import os
from typing import Annotated, Literal

from pydantic import Field

from rlpipe.config.base import NonNegative, PositiveCount, Settings, added


class RuntimeSettings(Settings):
    """How the work is carried out. Nothing here is part of what identifies a result."""

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: Literal["auto"] | PositiveCount = "auto"
    """Threads for matrix products. `auto` goes by the network's size and the cores available."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For hidden layers. `auto` takes bfloat16 for wide layers on a processor that has it."""
    kernel: Literal["auto", "blas", "onednn", "sparse"] = "auto"
    """What computes the networks in float32 on a CPU. `auto` goes by the processor."""
    compile: Literal["auto"] | bool = "auto"
    """Use `torch.compile`. `auto` does when the stage is long enough to repay it."""
    checkpoint_seconds: NonNegative = 60
    """Seconds between a training stage's checkpoints."""
    learners: Annotated[PositiveCount, Field(le=256)] = added(1)
    """Processes that each take a part of every batch."""

    @property
    def torchrun_rank(self) -> int | None:
        """This process's, if `torchrun` started the learners."""
        launched = self.learners > 1 and "TORCHELASTIC_RUN_ID" in os.environ
        return int(os.environ["RANK"]) if launched else None
