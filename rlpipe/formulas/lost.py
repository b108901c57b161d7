"""Which readings count as lost. Ingest drops their rows, and the service does not act on them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags
from rlpipe.formulas.columns import named
from rlpipe.formulas.expression import Variable, conditions_of
from rlpipe.text import folded

NINES = [10**digits - step for digits in range(3, 10) for step in (1, 0.1, 0.01)]
SENTINELS = [*NINES, 999.25, 6999, 7999, 8888, 32767, 32768, 3276.7, 3276.8, 65535, 6553.5]
"""What instruments and historians write for a lost reading, with either sign."""
SMALL_SENTINELS = [-99, -99.9, -99.99, -127, -273.15, -327.68, -1000, -10000]
"""These are real readings more often, and so must lie further from the others."""
HUGE = 2**31 - 256
SPREADSHEET_ERRORS = [
    *("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"),
    *("#nv", "#wert!", "#bezug!", "#zahl!", "#valeur!", "#nombre!", "#n/d", "#¡valor!", "#¡div/0!"),
]
NO_READING = [*SPREADSHEET_ERRORS, "unavailable", "unknown"]

Row = Mapping[str, object]


def _among(values: Array, numbers: Sequence[float]) -> Flags:
    """Within the seven digits that float32 keeps."""
    found = np.zeros(np.shape(values), bool)
    for number in np.array(numbers, float):
        found |= np.abs(values - number) <= 6e-7 * abs(number)
    return found


def is_sentinel(values: Array, least: float | Array, most: float | Array) -> Flags:
    """Usual sentinels that lie far outside the range of a column's other readings."""
    size, apart = np.abs(values), np.maximum(least - values, values - most)
    found = (_among(size, SENTINELS) | (size >= HUGE)) & (apart > most - least)
    found |= _among(values, SMALL_SENTINELS) & (apart > 3 * (most - least))
    # A raw output that is either shut or wide open reads 0 or 32767.
    switched = (least == 0) & (most == 0) & (values > 0) & (size < HUGE)
    return np.asarray(found & (apart > 0.25 * size) & ~switched)


class LostReadings:
    """The rules of the `data` section, for whole columns or for one step's readings."""

    def __init__(self, data: DataSettings | None) -> None:
        self.numbers: list[float] = []
        self.texts = [*NO_READING]
        """What stands for a lost reading in any column, with `data.missing_values`."""
        for cell in data.missing_values if data else ():
            if math.isfinite(number := _number(cell)):
                self.numbers.append(number)
            else:
                self.texts.append(str(cell).strip().lower())
        self._sentinels = data is None or data.sentinels == "drop"
        self._conditions = conditions_of(data)

    def listed(self, values: Array) -> Flags:
        return _among(values, self.numbers)

    def why_lost(self, value: object, logged: tuple[float, float] | None = None) -> str | None:
        """The end of a sentence that starts with the reading's name, or None for a good reading.

        `logged` is the reading's range in the dataset. Without it, only what is huge is a sentinel.
        """
        number = np.array(_number(value))
        word = value.strip().lower() if isinstance(value, str) else None
        if self.listed(number) or word in self.texts[len(NO_READING) :]:
            return f"is {value!r}, which data.missing_values lists"
        if not np.isfinite(number):
            return "is not a finite number"
        if self._sentinels and (is_sentinel(number, *logged) if logged else abs(number) >= HUGE):
            return f"is {number:g}, a sentinel for a lost reading"
        return None

    def failed_condition(self, rows: Sequence[Row]) -> str | None:
        """The first part of `data.keep` that the last of some consecutive rows fails.

        A part cannot fail if it needs a later row, or a row or column that is not given.
        """
        last = np.arange(len(rows)) == len(rows) - 1
        for condition in self._conditions:
            names = {each: named(each.name, list(rows[-1])) for each in condition.variables}
            if all(len(found) == 1 for found in names.values()):
                columns = {
                    each: np.array([self._cell(each, row.get(name)) for row in rows])
                    for each, (name,) in names.items()
                }
                values, complete = condition.evaluate(columns, last)
                if complete[-1] and not (np.isfinite(values[-1]) and values[-1]):
                    return condition.text
        return None

    def _cell(self, variable: Variable, value: object) -> float:
        if variable.text is not None:
            return folded("" if value is None else str(value)) == variable.text
        return math.nan if self.why_lost(value) else _number(value)


def _number(value: object) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        return float(value)  # type: ignore[arg-type]
    return math.nan
