"""The log of `rlpipe host` or `rlpipe connect`. Its actions are those that were applied."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from rlpipe.config.data import ColumnSettings, DataSettings
from rlpipe.data.service_log import EPISODE, REWARD, STEP, TERMINATED, TEST_STEP, TIME, UNIT, Tags
from rlpipe.errors import InputError, NotALogError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.tables.cells import identifiers
from rlpipe.ingest.tables.keeping import NOT_KEPT
from rlpipe.ingest.tables.loader import TableLoader
from rlpipe.ingest.tables.steps import kept, read_steps

FORMAT = "service log"


def read(path: Path, writer: DecodedFileWriter) -> None:
    writer.header.format, writer.header.lines, writer.header.checked = FORMAT, True, True
    steps, tags = read_steps(path, writer.reserve_text)
    own_rewards = writer.settings.reward is None and bool(steps[REWARD].notna().any())
    wanted = kept(steps, tags, writer.settings)
    writer.settings = _settings(writer.settings, tags, own_rewards)
    names = [TIME, EPISODE, STEP, *tags.readings, *tags.actions]
    names += [name for name in tags.others if steps[name].notna().any()]
    names += [REWARD] * own_rewards + [TERMINATED] * own_rewards
    loader = TableLoader(writer)
    try:
        needed = loader.choose({(name,): [] for name in names})
    except InputError as error:
        raise NotALogError(f"the service did not log what this pipeline reads: {error}") from None
    known = steps[list(needed)].notna()
    if own_rewards:
        # A last row's reward is in the next file, if anywhere. So the row only closes its episode.
        steps[EPISODE] += f" {steps[TIME].iloc[0]}"
        closing = ~steps[EPISODE].duplicated(keep="last")
        known.loc[closing, REWARD] = True
        steps.loc[closing, list(tags.actions)] = np.nan
    if empty := [name for name in known if not known[name].any()]:
        raise NotALogError(f"no step has a value of {empty[0]!r}.")
    if not (own_rewards or writer.settings.reward or "reward" in writer.header.roles):
        raise NotALogError("its steps have no reward. Send `last_reward`, or set data.reward.")
    whole = steps[wanted & known.all(axis=1)]
    left_out = {NOT_KEPT: ~wanted, "a step with an unknown value": wanted & ~known.all(axis=1)}
    for reason, rows in left_out.items():
        if rows.any():
            writer.drop(reason, int(rows.sum()))
    columns: dict[tuple[str, ...], pa.Array] = {
        (name,): pa.Array.from_pandas(whole[name]) for name in names
    }
    marks = whole.reindex(columns=[TEST_STEP + name for name in sorted(tags.actions)])
    loader.add(
        columns,
        whole.index.to_numpy() + 2,
        unit=identifiers(pa.array("unit " + whole[UNIT])),
        probe=marks.fillna(0).to_numpy(),
    )


def _settings(data: DataSettings, tags: Tags, own_rewards: bool) -> DataSettings:
    """Without those that say how the plant's own export is written."""
    mapped = data.columns
    unnamed = mapped.observation is None and tags.readings[0].startswith("observation")
    roles = {
        "observation": None if unnamed else mapped.observation or list(tags.readings),
        "action": list(tags.actions),
        "reward": [REWARD] if own_rewards else mapped.reward,
        "terminated": [TERMINATED] if own_rewards else [],
        "time": [TIME],
        "episode": [EPISODE],
        "step": [STEP],
    }
    off: dict[str, list[str]] = {role: [] for role in ("next_observation", "truncated", "done")}
    shared = data.model_dump(
        include={"path", "reward", "terminal", "missing_values", "sentinels", "max_gigabytes"}
    )
    return DataSettings(**shared, columns=ColumnSettings.model_validate(roles | off))
