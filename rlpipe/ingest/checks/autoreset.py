"""The extra step that Gymnasium's vector environments take after each episode, to reset.

Its observation is the episode's final one, its action is ignored, and its reward is 0.
"""

import numpy as np

from rlpipe.data.arrays import Array, Flags, Indices, hash_rows
from rlpipe.ingest.log import Log
from rlpipe.text import count

JUMP = 3
"""A reset moves the observation this many times as far as a usual step does."""
SAMPLE_ROWS = 2000


def set_resets_aside(log: Log) -> None:
    if log.header.checked or "reward" not in log or "reward" in log.computed:
        return
    flagged = log.flagged()
    ends = np.flatnonzero(flagged[:-1])
    if not len(ends):
        return
    unpaid = (log.column("reward") == 0) & ~flagged & ~log.flag("idle")
    if 2 * unpaid.sum() < len(ends):
        return
    stored = "next_observation" in log
    rows = _by_observation(log, unpaid, flagged) if stored else _by_place(log, unpaid, ends)
    if not len(rows):
        return
    text = (
        f"{count(len(rows), 'row')} only reset the environment, as a vector environment's do after "
        "each episode. They give no transition."
    )
    log.note("warning", "autoreset", text, int(rows[0]))
    resets = np.isin(np.arange(len(log)), rows)
    last, log.open_ended = log.flag("end"), log.open_ended or "end" not in log
    # Where none is stored, the row supplies the final observation of the episode before it.
    closing = resets & ~np.roll(last, 1) & (not stored)
    log.computed["idle"] = log.flag("idle") | closing
    log.computed["end"] = last | closing | np.append((resets & last & ~closing)[1:], False)
    log.findings.drop((resets & ~closing).sum(), "a vector environment's reset")
    log.keep(~resets | closing)


def _by_observation(log: Log, unpaid: Flags, flagged: Flags) -> Indices:
    finals = hash_rows(log.values("next_observation", np.flatnonzero(flagged)))
    found = [
        np.flatnonzero(unpaid[block] & np.isin(hash_rows(fields["observation"]), finals))
        + block.start
        for block, fields, _ in log.blocks()
    ]
    rows = np.concatenate(found)
    # A system that ran on through its ends also starts where it stopped, but does not jump.
    if len(finals) <= 2 * len(rows) <= 2 * len(finals) and (
        unpaid.sum() < 1.2 * len(rows) or _jump(log, rows, np.flatnonzero(~flagged))
    ):
        return rows
    return rows[:0]


def _by_place(log: Log, unpaid: Flags, ends: Indices) -> Indices:
    rows = ends[unpaid[ends + 1]] + 1
    if len(rows) < max(2, 0.8 * len(ends)):
        return rows[:0]
    steps = np.flatnonzero(~(log.flagged() | log.flag("end"))[:-1])
    return rows if _jump(log, rows[rows < len(log) - 1], steps) else rows[:0]


def _jump(log: Log, rows: Indices, steps: Indices) -> bool:
    """Whether some entry of the observation moves much further in these rows than in most."""

    def moves(some: Indices) -> Array:
        some = some[:: 1 + len(some) // SAMPLE_ROWS]
        stored = "next_observation" in log
        after = log.values("next_observation" if stored else "observation", some + (not stored))
        with np.errstate(invalid="ignore", over="ignore"):
            moved: Array = np.abs(after - log.values("observation", some))
        return np.nan_to_num(moved)

    if not len(steps := np.setdiff1d(steps, rows, assume_unique=True)):
        return False
    usual = np.quantile(moves(steps).astype(float), 0.75, axis=0)
    far = (moves(rows) > JUMP * usual) & (usual > 0)
    return bool(far.any(1).mean() > 0.6)
