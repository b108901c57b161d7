"""The champion's rewards as they come in, against the baseline's."""

from collections.abc import Sequence

import numpy as np

from rlpipe.config.service import RecordSettings
from rlpipe.data.arrays import Array
from rlpipe.serving.baseline import BATCHES, Baseline, Spread
from rlpipe.text import number

BLOCK = 100
"""A unit hands in so many rewards at once, so that neighbouring steps stay neighbours."""
_RECENT = 1000
"""A champion that has done well for long is also judged by so many of its latest steps alone."""
_WIDER = 1.4
"""Than the interval of `review`, since this looks every block, and rewards have long tails."""
_MOSTLY = 0.75
"""The share of its batches that must be below the baseline's mean. One bad spell is an upset."""


class RunningRecord:
    """For all the units of one policy."""

    def __init__(self, baseline: Baseline, rules: RecordSettings) -> None:
        self.by_episode = baseline.returns is not None
        usual = baseline.rewards if baseline.returns is None else baseline.returns
        self.comparable = len(baseline.rewards) >= rules.min_steps and len(usual) >= BATCHES
        self._usual = Spread.of(usual) if self.comparable else None
        self._rules, self._steps = rules, 0
        self._real: Array = np.zeros(0)

    def add(self, rewards: Sequence[float]) -> str | None:
        """A block of steps, or else a whole episode. Says how the record is clearly worse."""
        rules, usual = self._rules, self._usual
        self._steps += len(rewards)
        self._real = np.append(self._real, sum(rewards) if self.by_episode else rewards)
        self._real = self._real[-rules.window :]
        if usual is None or self._steps < rules.min_steps or len(self._real) < BATCHES:
            return None
        for length in sorted({len(self._real), max(_RECENT, rules.min_steps)}):
            real = Spread.of(self._real[-length:])
            gain = real.minus(usual)
            clear = gain.mean + _WIDER * (gain.high - gain.mean) < 0
            if clear and (real.batches < usual.mean).mean() >= _MOSTLY:
                self._real, self._steps = np.zeros(0), 0
                measure, spans = ("return", "episodes") if self.by_episode else ("reward", "steps")
                return (
                    f"the champion is clearly worse than the baseline, with a mean {measure} of "
                    f"{number(real.mean)} against {number(usual.mean)} in {real.length:,} {spans}."
                )
        return None
