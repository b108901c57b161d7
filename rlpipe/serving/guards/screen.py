"""Which readings may be acted on."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlpipe.config.control import ControlPipeline
from rlpipe.data.arrays import Array, Flags
from rlpipe.data.dataset import Dataset
from rlpipe.data.service_log import Tags
from rlpipe.errors import InputError
from rlpipe.formulas.columns import matching
from rlpipe.formulas.expression import expressions_of
from rlpipe.formulas.lost import LostReadings, Row, is_sentinel
from rlpipe.plant.roles import Roles, find_roles
from rlpipe.serving.guards.sensors import Behaviour, is_number

_MOST_ROWS, _FEWEST_ROWS = 500_000, 200


class Screen:
    """What ingest would drop, and how each reading behaves in a policy's log."""

    def __init__(self, settings: ControlPipeline, tags: Tags, dataset: Dataset | None) -> None:
        data, service, self._tags = settings.data, settings.service, tags
        self._lost, keep = LostReadings(data), data and expressions_of(data).get("keep")
        self.reach = 1 - min([0, *(shift for _, shift in keep.reads)]) if keep else 0
        """How many rows `data.keep` reads."""
        roles = Roles()
        with suppress(InputError):  # The file may name columns that only a later log has.
            roles = find_roles(data, dataset) if dataset else roles
        self.exogenous = [tags.readings[entry] for entry in (*roles.loads, *roles.setpoints)]
        told = [*service.steady, *(service.opcua.steady if service.opcua else [])]
        steady = [name for pattern in told for name in matching(pattern, tags.readings)]
        self.behaviours: dict[str, Behaviour] = {}
        if dataset and len(dataset.table) >= _FEWEST_ROWS:
            rows, layout = dataset.table[-_MOST_ROWS:], dataset.layout
            both = layout.observation, layout.next_observation
            sides = (rows[:, side].T[: len(tags.readings)] for side in both)
            for name, now, after in zip(tags.readings, *sides, strict=True):
                if (known := ~(self._coded(now) | self._coded(after))).any():
                    self.behaviours[name] = Behaviour.of(
                        now[known], after[known], name in self.exogenous, name in steady
                    )
            for name, values in zip(tags.actions, rows[:, layout.action].T, strict=True):
                self.behaviours[name] = Behaviour(float(values.min()), float(values.max()))
        still = (name for name, each in self.behaviours.items() if each.longest_still == math.inf)
        declared = [*data.hold, *(data.columns.exogenous or [])] if data else []
        self.steady = frozenset({*steady, *(still if self.behaviours else declared)})
        """The readings that may go unchanged for ever."""

    def _coded(self, values: Array) -> Flags:
        """An older release, or a file that did not list them yet, let such values into the log."""
        return self._lost.listed(values) | is_sentinel(values, *np.quantile(values, [0.01, 0.99]))

    def code(self, name: str, value: Any) -> str | None:
        """Says so, where a value is a code for a lost reading: the file's, or a usual one."""
        usual = self.behaviours.get(name)
        if isinstance(value, str):
            return self._lost.why_lost(value) if value.strip().lower() in self._lost.texts else None
        if not is_number(value):
            return None
        # The rules take longer than a step does, and almost no reading needs them.
        plain = usual.near(value) if usual else abs(value) < 1e9
        if plain and not any(math.isclose(value, n, rel_tol=1e-6) for n in self._lost.numbers):
            return None
        return self._lost.why_lost(value, (usual.low, usual.high) if usual else None)

    def codes(self, readings: Row) -> dict[str, str]:
        found = ((name, self.code(name, readings.get(name))) for name in self._tags.names)
        return {name: why for name, why in found if why}

    def blanked(self, rows: Array, names: Sequence[str]) -> Array:
        """With NaN for each code in these columns."""
        rows = rows.copy()
        for name, values in zip(names, rows.T, strict=True):
            usual = self.behaviours.get(name, Behaviour(0, 1))
            suspect = self._lost.listed(values) | is_sentinel(values, usual.low, usual.high)
            codes = [each for each in set(values[suspect].tolist()) if self.code(name, each)]
            values[np.isin(values, codes)] = np.nan
        return rows

    def not_kept(self, rows: Sequence[Row]) -> str | None:
        """A row's action is yet to be chosen, so a condition on one cannot be told."""
        if not self.reach:
            return None
        seen = rows[-1].keys() & {*self._tags.readings, *self._tags.others}
        failed = self._lost.failed_condition([*rows[:-1], {name: rows[-1][name] for name in seen}])
        return failed and f"data.keep does not hold ({failed})"
