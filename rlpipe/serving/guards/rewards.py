"""The champion's rewards as they come in, against the baseline's."""

import math
from collections.abc import Sequence

import numpy as np

from rlpipe.config.control import ControlPipeline
from rlpipe.data.arrays import Array
from rlpipe.data.service_log import Tags
from rlpipe.formulas.expression import Expression
from rlpipe.formulas.lost import Row
from rlpipe.serving.baseline import BATCHES, Baseline, Spread, reward_formula, tag_of
from rlpipe.serving.guards.sensors import is_number
from rlpipe.text import number

BLOCK = 110
"""A unit hands in so many steps at once, so that neighbouring steps stay neighbours."""
_RECENT = 1000
"""A champion that has done well for long is also judged by so many of its latest steps alone."""
_WIDER = 1.4
"""Than the interval of `review`, since this looks every block, and rewards have long tails."""
_MOSTLY = 0.75
"""The share of its batches that must be below the baseline's mean. One bad spell is an upset."""


class RunningRecord:
    """For all the units of one policy."""

    def __init__(self, baseline: Baseline, settings: ControlPipeline, tags: Tags) -> None:
        self._rules, self.by_episode = settings.service.record, baseline.returns is not None
        usual = baseline.rewards if baseline.returns is None else baseline.returns
        comparable = len(baseline.rewards) >= self._rules.min_steps and len(usual) >= BATCHES
        self._usual = Spread.of(usual) if comparable and settings.service.guards.record else None
        self._formula = reward_formula(settings) or Expression("reward", "data.reward")
        self._is_told = not (settings.data and settings.data.reward)
        self._tags = [tag_of(each, tags.names) for each in self._formula.variables]
        self._steps, self._real = 0, np.zeros(0)

    def cells(self, row: Row, in_control: bool, last_reward: float | None) -> list[float]:
        """What a unit keeps of a step, until it hands in a block of them."""
        cells = [in_control, last_reward, *map(row.get, self._tags)]
        return [float(cell) if is_number(cell) else math.nan for cell in cells]

    def add(self, cells: Sequence[float]) -> str | None:
        """A block of steps, or else a whole episode. Says how the record is clearly worse."""
        in_control, told, *columns = np.reshape(cells, (-1, 2 + len(self._tags))).T
        variables = dict(zip(self._formula.variables, columns, strict=True))
        rewards, complete = self._formula.evaluate(variables, np.arange(len(told)) == len(told) - 1)
        rewards, told = np.where(complete, rewards, np.nan), np.append(told[1:], np.nan)
        rewards = np.where(np.isfinite(told) & self._is_told, told, rewards)
        rewards = rewards[(in_control > 0) & np.isfinite(rewards)]
        return self._judged(rewards) if len(rewards) else None

    def _judged(self, rewards: Array) -> str | None:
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
