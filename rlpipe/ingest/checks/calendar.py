"""Whether what a plant is paid for, or what its controller does, follows the clock."""

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array
from rlpipe.data.dataset import Dataset
from rlpipe.formulas.columns import entries_named
from rlpipe.formulas.expression import Expression
from rlpipe.spaces.derived import DAY, is_weekend
from rlpipe.spaces.specs import reading_names

_LEAST_DAYS, _LEAST_OF_WEEKENDS, _LONGEST_PERIOD = 14, 4, 6 * 3600
_MOST_ROWS, _HOURS = 200_000, 24
_LEAST_SHARE = 0.25
"""Of a column's variance within a week, that the other days must foretell."""
_EVIDENCE = 5.0
"""By how many standard errors the days' gains must exceed none."""


def follows_the_clock(dataset: Dataset, local: Array, data: DataSettings) -> list[str]:
    """Among the actions, the reward and what it reads. `local` has each row's time on the wall."""
    layout, action, stride = dataset.layout, dataset.spaces.action, len(local) // _MOST_ROWS + 1
    days, seconds = np.divmod(local[::stride], DAY)
    dates, day = np.unique_inverse(days)
    enough = len(dates) >= _LEAST_DAYS and is_weekend(dates).sum() >= _LEAST_OF_WEEKENDS
    if not (enough and action.period and action.period <= _LONGEST_PERIOD):
        return []
    names = reading_names(dataset.spaces.observation)
    read = Expression(data.reward or "0", "data.reward").variables
    columns = {names[n]: n for each in read for n in entries_named(each.column, names)}
    columns |= {name: n for n, name in enumerate(action.labels, layout.action.start)}
    columns |= {"reward": layout.reward}
    hour = (seconds * _HOURS // DAY + _HOURS * is_weekend(days)).astype(int)
    week = ((days - dates[0]) // 7).astype(int)
    return [
        name
        for name, column in columns.items()
        if _is_foretold(dataset.table[::stride, column].astype(float), hour, day, week)
    ]


def _is_foretold(values: Array, hour: Array, day: Array, week: Array) -> bool:
    """Each day is held out in turn, and foretold by the others' means at the same hours."""
    if not np.ptp(values):
        return False
    values = values - _total(values, week) / _total(None, week)  # A season is not the clock's.
    own = day * 2 * _HOURS + hour
    others = np.maximum(_total(None, hour) - _total(None, own), 1)
    foretold = (_total(values, hour) - _total(values, own)) / others
    gains = np.bincount(day, values**2 - (values - foretold) ** 2)
    clear = gains.mean() > _EVIDENCE * gains.std() / np.sqrt(len(gains))
    return bool(clear and gains.sum() > _LEAST_SHARE * (values**2).sum())


def _total(values: Array | None, groups: Array) -> Array:
    """For each row, its group's sum, or with no values its size."""
    return np.asarray(np.bincount(groups, values)[groups])
