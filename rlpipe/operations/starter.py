"""A first pipeline file: the sample's, or one for the user's own log."""

import glob
import logging
import re
import shutil
from pathlib import Path

import yaml

from rlpipe.config.base import is_url
from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.errors import InputError
from rlpipe.operations.paths import SAMPLE

logger = logging.getLogger(__name__)

_SAMPLE_FILES = ("pendulum.hdf5", "pipeline.yaml")
_SAMPLE_ENV = "Pendulum-v1"
_WITHOUT_ENV = """\
# Without `env` there is no fine-tuning, and validation estimates returns from the log.
# env: MyTask-v0
"""
_TO_TUNE = """\
# Settings that are worth trying first:
# network: {hidden: [256, 256]}
# pretrain: {algorithm: iql, steps: 20000}
# finetune: {algorithm: sac, frames: 20000}
# gate: {min_return: 0}
"""


def write_starter(folder: Path, log: str | None, env: str | None) -> Path:
    """It never replaces a file."""
    for name in ("pipeline.yaml",) if log else _SAMPLE_FILES:
        if (folder / name).exists() or (folder / name).is_symlink():
            raise InputError(f"{folder / name} is already there. Name another folder.")
    if not log and env not in (None, _SAMPLE_ENV):
        raise InputError(f"The sample log is of {_SAMPLE_ENV}. For {env}, also give --data LOG.")
    text = _for_log(folder, log, env) if log else None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if text:
            (folder / "pipeline.yaml").write_text(text, encoding="utf-8")
        else:
            for name in _SAMPLE_FILES:
                shutil.copyfile(SAMPLE / name, folder / name)
    except OSError as error:
        raise InputError(f"Cannot write into {folder}: {error.strerror}.") from None
    return folder / "pipeline.yaml"


def _for_log(folder: Path, log: str, env: str | None) -> str:
    from rlpipe.envs.make import describe_env
    from rlpipe.ingest.inspection import inspect
    from rlpipe.ingest.sources import find_sources

    data, settings = DataSettings(path=log), EnvSettings(id=env) if env else None
    find_sources(data, folder / "runs")
    if settings:
        describe_env(settings)
    # What is wrong inside the log may need `data.columns`, so the file is still written.
    summary = inspect(data, settings)
    for finding in summary.findings:
        if finding.level == "error":
            logger.warning("%s", finding.message)
    # A log cannot be trusted to name code, and `module:Name` would be imported.
    env = env or (summary.env if re.fullmatch(r"[\w./-]+", summary.env or "") else None)
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip("._-")[:100] or "policy"
    document = {"name": name, "env": env, "data": {"path": _as_seen_from(folder, log)}}
    given = {key: value for key, value in document.items() if value}
    text = yaml.safe_dump(given, sort_keys=False, allow_unicode=True, width=10_000)
    return f"{text}\n{'' if env else _WITHOUT_ENV}{_TO_TUNE}"


def _as_seen_from(folder: Path, log: str) -> str:
    """Relative if the log lies in the folder, so that the two can move together."""
    path, home = Path(log).expanduser().absolute(), folder.absolute()
    if is_url(log) or not (path.exists() or glob.has_magic(log)):  # a URL or a Minari id
        return log
    return str(path.relative_to(home) if path.is_relative_to(home) else path)
