"""The latest part of the service's log, with the files that are still being written."""

import logging
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from rlpipe.data import service_log as log
from rlpipe.data.service_log import Tags
from rlpipe.errors import InputError
from rlpipe.ingest.tables.steps import read_steps

logger = logging.getLogger(__name__)

MOST_FILES = 500
MOST_ROWS = 500_000


def recent_steps(files: Sequence[Path]) -> tuple[pd.DataFrame, Tags] | None:
    """In the order of their times, with the tags of the newest file."""
    tables: list[tuple[pd.DataFrame, Tags]] = []
    for file in reversed(files[-MOST_FILES:]):
        try:
            tables.append(read_steps(file))
        except (InputError, OSError) as error:
            logger.warning("Passed over %s: %s", file, error)
        if sum(len(steps) for steps, _ in tables) >= MOST_ROWS:
            break
    if not tables:
        return None
    steps = pd.concat([steps for steps, _ in reversed(tables)])
    return steps.sort_values(log.TIME, kind="stable", ignore_index=True), tables[0][1]
