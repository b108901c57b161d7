"""What the readings would do under a plan, with a band."""

import logging
import math
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rlpipe.data.dataset import Dataset, Layout, write_dataset
from rlpipe.plant.diagnostics import held_out_forecast, open_loop
from rlpipe.plant.log import PlantLog
from rlpipe.plant.plan import Plan
from rlpipe.plant.stored import Fitted
from rlpipe.text import number

logger = logging.getLogger(__name__)

_WIDTH = 1.96
"""Of the band on each side, in standard errors."""
_LONGEST_SEEN, _ROOM = 500, 0.1


@torch.no_grad()
def filled_in(plan: Plan, fitted: Fitted) -> pd.DataFrame:
    """The plan, with `NAME.low` and `NAME.high` after each predicted reading."""
    logged, table = fitted.model.log, plan.table
    values = np.repeat(table.to_numpy()[None], 3, 0)
    errors = _held_out_errors(fitted, max(end - start for _, start, end in plan.stretches))
    for first, start, end in plan.stretches:
        log = _as_log(table[first:end], logged)
        begins, actions = torch.tensor([start - first]), log.actions[None, start - first :]
        members, judges = (
            open_loop(each.on(log), begins, actions)[:, 0]
            for each in (fitted.for_training, fitted.for_judging)
        )
        # Without the highest and the lowest, as one member may go astray far from the log.
        outer = len(members) // 5
        mean = members.sort(0).values[outer : len(members) - outer].mean(0)
        half = _WIDTH * (errors[: len(mean)].square() + judges.var(0)).sqrt()
        band = torch.stack([mean, mean - half, mean + half]).clamp(*logged.walls)
        values[:, start + 1 : end, logged.predicted] = band[..., logged.predicted]
    _warn(plan, values[0], fitted)
    columns = dict(plan.times)
    for n, name in enumerate(table.columns):
        columns[name] = values[0, :, n]
        if n in logged.predicted:
            columns |= {f"{name}.low": values[1, :, n], f"{name}.high": values[2, :, n]}
    return pd.DataFrame(columns).drop(columns=[*logged.spaces.observation.derived.names])


def _as_log(rows: pd.DataFrame, logged: PlantLog) -> PlantLog:
    """Empty cells repeat the last value. The model's own readings take the place of those."""
    spaces, values = logged.spaces, rows.ffill().bfill().fillna(0).to_numpy()
    layout, (readings, actions) = Layout.of(spaces, False), np.hsplit(values, [logged.readings])
    table = np.zeros((len(rows) - 1, layout.width), np.float32)
    table[:, layout.observation], table[:, layout.next_observation] = readings[:-1], readings[1:]
    table[:, layout.action], table[-1, layout.last] = actions[:-1] - spaces.action.start, 1
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder:
        write_dataset(Path(folder), spaces, table)
        return PlantLog(Dataset(Path(folder)), np.arange(len(table)), logged.roles)


def _held_out_errors(fitted: Fitted, steps: int) -> Tensor:
    """Their root mean square, `(steps, readings)`.

    Beyond the runs that the log has room for they grow as they last did, up to half the range.
    """
    found, log = held_out_forecast(fitted.model, min(steps, _LONGEST_SEEN)), fitted.model.log
    errors = (found.predicted - found.logged).square().mean(0).sqrt().cummax(0).values + 1e-30
    power = ((errors[-1] / errors[len(errors) // 2]).log() / math.log(2)).clamp_max(0.5)
    later = errors[-1] * (torch.arange(len(errors), steps)[:, None] / len(errors)) ** power
    most = torch.maximum(errors[-1], (log.high - log.low)[: log.readings] / 2)
    return torch.cat([errors, later.minimum(most)])


def _warn(plan: Plan, values: np.typing.NDArray[np.float32], fitted: Fitted) -> None:
    log, action = fitted.model.log, fitted.model.log.spaces.action
    ahead = np.concatenate([values[start:end] for _, start, end in plan.stretches])
    amounts = {log.readings + n: log.readings + column for n, column in enumerate(action.amounts)}
    for entry, column in ({n: n for n in log.seen if n < log.readings} | amounts).items():
        low, high = float(log.low[entry]), float(log.high[entry])
        if (abs(ahead[:, column] - (low + high) / 2) > (0.5 + _ROOM) * (high - low)).any():
            logger.warning(
                "%s leaves its logged range (%s to %s), beyond which the model only guesses.",
                plan.table.columns[column],
                number(low),
                number(high),
            )
    unknown = {
        action.labels[column]
        for entry, column in enumerate(action.entries)
        if not fitted.description.training.is_excited(entry)
    }
    for name in sorted(unknown):
        logger.warning("The log cannot show what %s does. `rlpipe probe` plans step tests.", name)
