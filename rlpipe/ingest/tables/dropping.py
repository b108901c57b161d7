"""Leaving rows out, so that those on either side never become neighbours."""

import numpy as np

from rlpipe.data.arrays import Flags
from rlpipe.ingest.decoded import Mark
from rlpipe.ingest.findings import Findings
from rlpipe.ingest.log import Log


def drop_rows(log: Log, rows: Flags, reason: str, findings: Findings) -> None:
    """Of a log in order. Its episodes end before them."""
    if rows.any():
        findings.drop(rows.sum(), reason)
        log.computed["end"] = log.flag("end") | np.append(rows[1:], False)
        log.keep(~rows)


def drop_unplaced(log: Log, rows: Flags, reason: str, findings: Findings) -> None:
    """Of a log in its files' order. Their neighbours there are marked."""
    if rows.any():
        findings.drop(rows.sum(), reason)
        marks = log.column("marks").copy()
        marks[:-1][rows[1:]] |= Mark.BEFORE_LOSS.value
        marks[1:][rows[:-1]] |= Mark.AFTER_LOSS.value
        log.computed["marks"] = marks
        log.keep(~rows)
