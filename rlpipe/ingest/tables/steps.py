"""One file of the service's log as a table, with what each step's successor reveals about it."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from rlpipe.config.data import DataSettings
from rlpipe.data import service_log as log
from rlpipe.data.arrays import Array
from rlpipe.data.service_log import Tags
from rlpipe.errors import NotALogError
from rlpipe.formulas.columns import named
from rlpipe.formulas.expression import Expression, Variable, conditions_of
from rlpipe.ingest.text_files import open_text
from rlpipe.text import folded

_BLOCK = 1 << 22
_TEXTS = (log.UNIT, log.EPISODE, log.MODE, log.POLICY, log.STATUS, log.REASON)


def read_steps(
    path: Path, check_size: Callable[[int], None] = lambda characters: None
) -> tuple[pd.DataFrame, Tags]:
    """An action is NaN where it is not known to have been applied.

    The reward and the flag for an end are moved to the row of the action that earned them.
    """
    blocks: list[str] = []
    with open_text(path, "utf-8") as stream:
        while block := stream.read(_BLOCK):
            check_size(len(blocks) * _BLOCK + len(block))
            blocks.append(block)
    whole_lines = "".join(blocks).rpartition("\n")[0]  # A power cut may leave half of the last.
    try:
        steps = pd.read_csv(
            io.StringIO(whole_lines),
            dtype=dict.fromkeys(_TEXTS, "str"),
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
        tags = Tags.of(list(steps.columns))
        steps[log.TIME] = pd.to_datetime(steps[log.TIME], format="ISO8601", utc=True)
        numbers = [log.STEP, log.VERSION, log.REWARD, log.TERMINATED]
        numbers += [name for name in tags.header[len(log.ABOUT) :] if name not in tags.others]
        steps[numbers] = steps[numbers].astype(float)
    except (ValueError, KeyError, StopIteration) as error:
        raise NotALogError(
            f"it starts as the service's log does, but is damaged: {error}"
        ) from None
    for name in tags.others:
        if steps[name].dtype == "str":
            steps[name] = steps[name].str.removeprefix("'")
    _settle(steps, tags)
    return steps, tags


def _settle(steps: pd.DataFrame, tags: Tags) -> None:
    episodes = steps[log.EPISODE]
    following = steps.groupby(episodes).shift(-1)
    following[following[log.STEP] != steps[log.STEP] + 1] = None
    steps[log.REWARD], steps[log.TERMINATED] = following[log.REWARD], following[log.TERMINATED]
    steps[log.TERMINATED] = steps[log.TERMINATED].fillna(0)
    acts = (log.CONTROL, log.PROBE)
    in_control = steps[log.MODE].isin(acts)
    for name in tags.actions:
        # Where the actuator stands at the next step is what became of the answer.
        found = following[log.POSITION + name].where(following[log.MODE].isin(acts))
        ignored = in_control & found.notna() & ~np.isclose(found, steps[name], 1e-3, 0.01)
        in_doubt = found.isna() & ignored.groupby(episodes).shift(1, fill_value=False)
        steps[name] = steps[name].mask(in_control, found.fillna(steps[name]).mask(in_doubt))
        # So it is where `host` has handed back, and cannot know what its caller does.
        steps[name] = steps[name].fillna(following[log.POSITION + name].mask(in_control))


def values_of(formula: Expression, steps: pd.DataFrame, tags: Tags) -> "pd.Series[float]":
    """For each step. NaN where a column, a value or a neighbouring step is missing."""
    ordered = steps.sort_values([log.EPISODE, log.STEP])
    last = ordered.groupby(log.EPISODE)[log.STEP].shift(-1) != ordered[log.STEP] + 1
    columns = {each: _variable(each, ordered, tags) for each in formula.variables}
    values, complete = formula.evaluate(columns, last.to_numpy())
    known = np.where(complete & np.isfinite(values), values, np.nan)
    return pd.Series(known, ordered.index).reindex(steps.index)


def kept(steps: pd.DataFrame, tags: Tags, data: DataSettings) -> "pd.Series[bool]":
    """By `data.keep`. A condition on what was never logged, such as a quality, drops nothing."""
    holds = pd.Series(True, steps.index)
    for condition in conditions_of(data):
        if (values := values_of(condition, steps, tags)).notna().any():
            holds &= values.fillna(0) != 0
    return holds


def _variable(variable: Variable, steps: pd.DataFrame, tags: Tags) -> Array:
    found = named(variable.name, tags.names)
    if len(found) != 1:
        return np.full(len(steps), np.nan)
    cells = steps[found[0]]
    if variable.text is None:
        return pd.to_numeric(cells, errors="coerce").to_numpy(float)
    matches = {cell: folded(str(cell)) == variable.text for cell in cells.dropna().unique()}
    return cells.map(matches).to_numpy(float)
