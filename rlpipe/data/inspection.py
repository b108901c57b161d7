"""Describing and checking logs outside any store."""

import tempfile
from pathlib import Path

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.convert import convert
from rlpipe.data.decode import read_logs
from rlpipe.data.findings import Findings, LogSummary
from rlpipe.data.sources import find_sources, within_days
from rlpipe.progress import Progress, silent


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
    findings = Findings()
    sources = within_days(find_sources(data, store), data.window.days)
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
        logs = read_logs(sources, data, Path(scratch), findings, progress=progress)
        return convert(logs, data, env, findings, out, progress)
