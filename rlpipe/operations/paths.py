"""Where rlpipe keeps what belongs to no pipeline's store, and where its sample lies."""

import os
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "sample"


def data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "rlpipe"
