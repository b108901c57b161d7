"""One tag's readings in order, and the value that it has at a grid's points."""

from dataclasses import dataclass

import numpy as np

from rlpipe.data.arrays import LOST, Array, Flags, Indices
from rlpipe.ingest.tables.grid import nearest

ROUND_SPACINGS = np.array([1, 2, 3, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600, 86400])


@dataclass
class Series:
    rows: Indices
    """Where its readings lie in the log."""
    times: Array
    values: Array
    """`LOST` where a reading is known to be wrong."""
    used: Flags
    held: bool = False

    def at(self, moments: Array, half_step: float, bridge: float) -> Indices:
        """The reading for each of the sorted moments, or -1."""
        start, stop = np.searchsorted(self.times, [moments[0] - half_step, moments[-1] + half_step])
        start = max(start - 1, 0)
        times, values = self.times[start : stop + 2], self.values[start : stop + 2]
        if self.held:
            found = np.searchsorted(times, moments + 2e-6 * half_step, "right") - 1
            return np.where(found >= 0, found + start, -1)
        ticks, points = ((each - moments[0]) / (2 * half_step) for each in (times, moments))
        found = nearest(ticks, np.ones(len(ticks), bool), points, bridge)
        if (spoilt := (found >= 0) & (values[found] == LOST)).any():
            good = nearest(ticks, values != LOST, points[spoilt], 0)
            found[spoilt] = np.where(good >= 0, good, found[spoilt])
        return np.where(found >= 0, found + start, -1)


def usual_spacing(series: list[Series]) -> float:
    """The interval at which most readings come, rounded unless it is exact."""
    steps = np.concatenate([np.diff(each.times[:100_000]) for each in series]).round(6)
    if not len(steps):
        return 1.0
    usual = float(np.quantile(steps, 0.5, method="lower"))
    if (steps == usual).mean() > 0.5 and (steps < usual).mean() < 0.1 and usual > 0:
        return usual
    near = ROUND_SPACINGS[np.abs(np.log(ROUND_SPACINGS / max(usual, 1e-6))).argmin()]
    return float(near) if 0.8 < near / max(usual, 1e-6) < 1.25 else float(f"{usual:.2g}") or 1e-6


def only_on_change(series: list[Series], spacing: float) -> bool:
    """Whether a tag, over all episodes, is silent too often to be sampled at this spacing."""
    steps = np.concatenate([np.diff(each.times) for each in series])
    return len(steps) < 2 or bool((steps > 1.5 * spacing).mean() > 0.2)
