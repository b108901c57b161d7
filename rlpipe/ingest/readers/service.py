"""The log of `rlpipe host` or `rlpipe connect`. Its actions are those that were applied."""

from pathlib import Path

import numpy as np

from rlpipe.config.data import ColumnSettings, DataSettings
from rlpipe.data.service_log import ABOUT, EPISODE, REWARD, STEP, TERMINATED, TIME, UNIT, Tags
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.errors import NotALogError
from rlpipe.ingest.readers.probe import Probe
from rlpipe.text import count

FORMAT = "service log"


def recognises(probe: Probe) -> bool:
    return probe.text.startswith(",".join(ABOUT[:2]))


def read(path: Path, part: DecodedFileWriter) -> None:
    import pyarrow as pa

    from rlpipe.ingest.tables.cells import identifiers
    from rlpipe.ingest.tables.loader import TableLoader
    from rlpipe.ingest.tables.steps import read_steps

    part.header.format, part.header.lines, part.header.checked = FORMAT, True, True
    steps, tags = read_steps(path, part.reserve_text)
    own_rewards = part.settings.reward is None and bool(steps[REWARD].notna().any())
    part.settings = _settings(part.settings, tags, own_rewards)
    names = [TIME, EPISODE, STEP, *tags.readings, *tags.actions, *tags.others]
    names += [REWARD] * own_rewards + [TERMINATED] * own_rewards
    loader = TableLoader(part)
    try:
        needed = loader.choose({(name,): [] for name in names})
    except InputError as error:
        raise NotALogError(f"it was logged under other settings: {error}") from None
    known = steps[list(needed)].notna()
    if own_rewards:
        # A last row's reward is in the next file, if anywhere. So the row only closes its episode.
        steps[EPISODE] += f" {steps[TIME].iloc[0]}"
        closing = ~steps[EPISODE].duplicated(keep="last")
        known.loc[closing, REWARD] = True
        steps.loc[closing, list(tags.actions)] = np.nan
    if empty := [name for name in known if not known[name].any()]:
        raise NotALogError(f"no step has a value of {empty[0]!r}.")
    if not (own_rewards or part.settings.reward or "reward" in part.header.roles):
        raise NotALogError("its steps have no reward. Send `last_reward`, or set data.reward.")
    whole = steps[known.all(axis=1)]
    if left_out := len(steps) - len(whole):
        text = f"{count(left_out, 'step')} with an unknown value or action are left out."
        part.note("info", "service-log", text)
    columns = {(name,): pa.Array.from_pandas(whole[name]) for name in names}
    loader.add(
        columns, whole.index.to_numpy() + 2, unit=identifiers(pa.array("unit " + whole[UNIT]))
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
    kept = data.model_dump(include={"path", "reward", "terminal", "keep", "max_gigabytes"})
    return DataSettings(**kept, columns=ColumnSettings.model_validate(roles | off))
