"""The minimum run times that a log shows."""

import numpy as np

from rlpipe.data.arrays import Array, Indices
from rlpipe.ingest.checks.selection import Selection
from rlpipe.ingest.limits import Limits, columns_named
from rlpipe.spaces.action import Action

_LEAST_RUNS, _LEAST_LENGTHS = 20, 5
_LONGEST_STEPS, _LONGEST_SECONDS = 1024, 7200
"""Anything that stays for longer follows a schedule."""


def with_found_holds(action: Action, chosen: list[Selection], limits: Limits) -> Action:
    """A choice that has one, and never skipped a value, is kept from skipping too."""
    told = {
        column: limit.min_hold
        for name, limit in limits.items()
        if limit.min_hold is not None
        for column in columns_named(name, action)
    }
    parts = list(action.parts)
    for column, (label, part) in enumerate(zip(action.labels, action.parts, strict=True)):
        if len(part.values) < 2 or told.get(column) == 0:
            continue
        found = zip(*(_runs(each, column) for each in chosen), strict=True)
        runs, moves = map(np.concatenate, found)
        hold, gap, rules = shortest_run(runs), float(np.diff(part.values).max()), []
        longest = min(_LONGEST_STEPS, _LONGEST_SECONDS / (action.period or 1))
        if column not in told:
            if not 1 < hold <= longest:
                continue
            parts[column] = part.model_copy(update={"min_hold": hold})
            rules += [f"{'nearly ' * bool(runs.min() < hold)}always stays for {hold} steps or more"]
        if len(part.values) > 2 and len(moves) >= _LEAST_RUNS and moves.max() <= gap * 1.001:
            parts[column] = parts[column].model_copy(update={"max_move": gap})
            rules += ["never skips a value"]
        if rules:
            text = (
                f"In {len(moves):,} changes, {label} {' and '.join(rules)}. The policy will keep "
                f"to that, unless you set `limits: {{{label}: {{min_hold: 0}}}}`."
            )
            chosen[0].log.findings.add("info", "min-hold", text)
    return action.changed(parts=parts)


def _runs(chosen: Selection, column: int) -> tuple[Indices, Array]:
    """The lengths of those whose start and end are both logged, and the size of each change."""
    log = chosen.log
    entry = log.permutations["action"][column] if "action" in log.permutations else column
    values, last = log.column("action")[chosen.used, entry], chosen.last[chosen.used]
    moves = abs(np.diff(values)) * ~last[:-1]
    changes = np.flatnonzero(moves)
    return np.diff(changes)[np.diff(np.cumsum(last)[changes]) == 0], moves[changes]


def shortest_run(runs: Indices) -> int:
    """1 unless chance or a regular cycle cannot explain that no run is shorter."""
    lengths, counts = np.unique(runs, return_counts=True)
    if len(runs) < _LEAST_RUNS or len(lengths) < _LEAST_LENGTHS:
        return 1
    # Runs pile up where a timer ends them. A few shorter ones are trips, or an operator's doing.
    shorter = counts.cumsum() - counts
    walls = (
        (counts >= 10)
        & (counts >= counts.max() / 2)
        & (shorter <= np.minimum(counts / 5, len(runs) / 20))
    )
    if walls.any():
        return int(lengths[walls][0])
    # If changes came at random, so many runs would lack a shorter one once in a thousand logs.
    least = int(lengths[0])
    unlikely = len(runs) * (least - 1) > 7 * (runs.mean() - least + 1)
    return least if unlikely and least <= 0.6 * np.median(runs) else 1
