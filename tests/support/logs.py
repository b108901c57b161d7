"""Small logs, and reading them into a dataset without a store."""

import tempfile
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import Dataset
from rlpipe.ingest.convert import inspect
from rlpipe.ingest.findings import LogSummary


@dataclass
class Read:
    summary: LogSummary
    dataset: Dataset

    def __getitem__(self, field):
        values = np.asarray(self.dataset.table[:, getattr(self.dataset.layout, field)])
        return values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values

    @property
    def pairs(self):
        """Each transition's observation and next observation, where they are single numbers."""
        return list(
            zip(self["observation"].tolist(), self["next_observation"].tolist(), strict=True)
        )

    def said(self, kind):
        return said(self.summary, kind)


def said(summary, kind):
    return "\n".join(finding.message for finding in summary.findings if finding.kind == kind)


def _settings(path, env, data):
    paths = [str(each) for each in path] if isinstance(path, list) else str(path)
    return DataSettings(path=paths, **data), EnvSettings.model_validate(env) if env else None


def look(path, env=None, **data):
    return inspect(*_settings(path, env, data))


def read(path, env=None, **data):
    """The dataset is written to a hidden folder beside the log."""
    beside = Path(path[0] if isinstance(path, list) else path).parent
    out = Path(tempfile.mkdtemp(prefix=".", dir=beside))
    return Read(inspect(*_settings(path, env, data), out=out), Dataset(out))


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
    return path


def steps(lengths=(3, 3), terminal=(), start=0, **changes):
    """D4RL's arrays. Episode n sees 100n, 100n + 1, ..., and a change of None removes an array."""
    seen = np.concatenate([100.0 * (start + n) + np.arange(size) for n, size in enumerate(lengths)])
    ends = np.cumsum(lengths) - 1
    terminals = np.isin(np.arange(len(seen)), ends[list(terminal)])
    arrays = {
        "observations": seen[:, None],
        "actions": np.sin(seen + 1)[:, None],
        "rewards": seen / 10,
        "terminals": terminals,
        "timeouts": np.isin(np.arange(len(seen)), ends) & ~terminals,
    } | changes
    return {name: values for name, values in arrays.items() if values is not None}


def write_csv(path, *lines):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


PLANT = {"columns": {"observation": "temp", "action": "valve"}, "reward": "-temp"}


def quarter_hours(numbers, start="2024-06-01"):
    """A plant's lines of timestamp, temp and valve. The temperature is the row's number."""
    first = datetime.fromisoformat(start)
    return [f"{first + timedelta(minutes=15 * n)},{n},{n % 7 + 0.25}" for n in numbers]


def successive(*stretches):
    """The pairs that these ranges of temperatures give."""
    return [pair for stretch in stretches for pair in pairwise(stretch)]


def lines_counted(summary):
    return summary.transitions + sum(summary.dropped.values()) + sum(summary.passed_over.values())
