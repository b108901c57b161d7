"""Reading logs of transitions from start to end, for `inspect` and ingest alike."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import write_empty_dataset
from rlpipe.envs.make import describe_env
from rlpipe.errors import InputError
from rlpipe.ingest.convert import convert
from rlpipe.ingest.decode import read_logs
from rlpipe.ingest.findings import Findings, LogSummary
from rlpipe.ingest.limits import Limits, with_given_values
from rlpipe.ingest.sources import Source, find_sources, within_days
from rlpipe.progress import Progress, silent
from rlpipe.spaces.specs import Spaces


def inspect(
    data: DataSettings,
    env: EnvSettings | None = None,
    progress: Progress = silent,
    store: Path | None = None,
    out: Path | None = None,
) -> LogSummary:
    """What ingest would refuse is a finding of level `error`, if the log can be read at all.

    With `out`, errors are raised as ingest raises them, and the dataset is written there.
    """
    return read(within_days(find_sources(data, store), data.window.days), data, env, out, progress)


def read(
    sources: list[Source],
    data: DataSettings,
    env: EnvSettings | None,
    out: Path | None,
    progress: Progress,
    experience: Sequence[Source] = (),
    remembered: Mapping[Path, str] | None = None,
    image_size: int | None = None,
    limits: Limits | None = None,
) -> LogSummary:
    findings = Findings()
    with tempfile.TemporaryDirectory(prefix="rlpipe-", dir=out) as folder:
        logs = read_logs(sources, data, Path(folder), findings, remembered, progress)
        if experience:
            scratch = Path(tempfile.mkdtemp(dir=folder))
            for log in read_logs(list(experience), data, scratch, findings):
                log.windowed = False
                logs.append(log)
        return convert(logs, data, env, findings, out, progress, image_size, limits)


def write_no_log(env: EnvSettings, out: Path, image_size: int | None, limits: Limits) -> LogSummary:
    """What stands in for the log of a pipeline without `data`: the spaces, and no rows."""
    spaces = describe_env(env).spaces
    action = with_given_values(spaces.action, limits)
    if not all(map(math.isfinite, action.low + action.high)):
        raise InputError(
            f"{env.label} has unbounded actions, and there is no log to take bounds from. Give "
            "its action space finite ones."
        )
    spaces = Spaces(observation=spaces.observation.brought_to(image_size), action=action)
    write_empty_dataset(out, spaces)
    return LogSummary(
        observation_size=spaces.observation.size,
        images={image.label: image.shape for image in spaces.observation.images},
        action=str(action),
        action_parts=dict(zip(action.labels, map(str, action.parts), strict=True)),
    )
