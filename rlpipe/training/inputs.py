"""What a trainer is built from, besides the settings."""

from pathlib import Path
from typing import Any, NamedTuple


class Inputs(NamedTuple):
    dataset: Path
    start: Path | None = None
    """A checkpoint. Without one, the networks are new."""
    simulator: Path | None = None
    """The folder that `fit` wrote."""
    runtime: Any = None
    """That of the checkpoint which is resumed. It settles what is `auto`."""
