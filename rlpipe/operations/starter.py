"""A first pipeline file: the sample's, or one for the user's own log."""

import glob
import json
import logging
import re
import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from rlpipe.config.base import is_url
from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.errors import InputError
from rlpipe.ingest.findings import LogSummary
from rlpipe.text import some

if TYPE_CHECKING:
    from rlpipe.ingest.guessing import Guess

logger = logging.getLogger(__name__)

SAMPLE = Path(__file__).parents[1] / "sample"
_SAMPLE_FILES = ("pendulum.hdf5", "pipeline.yaml")
_FEWEST_PLANT_ROWS = 150
"""No simulator can be learned from fewer."""
_SAMPLE_ENV = "Pendulum-v1"
_WITHOUT_ENV = """\
# Without `env` there is no fine-tuning, and validation estimates returns from the log.
# env: MyTask-v0
"""
_WITHOUT_SIMULATOR = "simulator: null  # none can be learned from this log\n"
_FOR_A_PLANT = """\
  # action_bounds: [0, 100]  # without it, the logged range
  # keep: mode == 'AUTO'     # other rows are dropped
  # missing_values: [-9999]  # what stands for a lost reading
  # bad_rows: drop_rows      # without it, a row with an empty cell is an error
history: auto  # how many steps the policy sees
simulator: {}  # learn one from the log, to train and judge in
"""
_FOR_IMAGES = """\
images: {size: 32}  # the longer side, in pixels
# history: 3        # frames to stack, where one does not show how things move
pretrain: {steps: 5000, batch_size: 64}
finetune: {frames: 5000, batch_size: 64}
"""
_TO_TUNE = """\
# Settings that are worth trying first:
# pretrain: {steps: 20000}
# finetune: {frames: 20000}
"""
_MEANINGS = {
    "time": "when each row was logged",
    "tag": "what each row is a reading of",
    "value": "the reading itself",
    "observation": "what the controller sees",
    "action": "what it sets",
    "exogenous": "observations that no action moves: setpoints and loads",
}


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
    from rlpipe.ingest.guessing import Guess, exogenous_among, guess, survey
    from rlpipe.ingest.sources import find_sources

    data, settings = DataSettings(path=log), EnvSettings(id=env) if env else None
    sources = find_sources(data, folder / "runs")
    if settings:
        describe_env(settings)
    summary, problems = _try(data, settings)
    guessed, columns = Guess({}), []
    if summary is None or summary.mean_return is None:
        found = survey(sources, data)
        guessed, columns = guess(found), list(found.columns)
    if guessed.roles.keys() >= {"observation", "action"}:
        tried = {"columns": guessed.roles, "reward": guessed.reward, "hold": guessed.hold}
        summary, problems = _try(DataSettings.model_validate({"path": log} | tried), settings)
    # A log cannot be trusted to name code, and `module:Name` would be imported.
    if not env and summary and re.fullmatch(r"[\w./-]+", summary.env or ""):
        env = summary.env
    roles = summary.sources[0].roles if summary else guessed.roles
    is_plant = not env and "time" in roles and (summary is None or _can_be_simulated(summary))
    if is_plant and not guessed.roles and (loads := exogenous_among(roles["observation"], [])):
        guessed.roles["exogenous"] = loads
    if guessed.roles:
        problems.append(
            "The lines marked `guess` need checking. `rlpipe inspect` shows their effect."
        )
    env_lines = _env_lines(env, summary, problems) if env else []
    for problem in problems:
        logger.warning("%s", problem)
    name = re.sub(r"[^\w.-]+", "-", folder.resolve().name).strip("._-")[:100] or "policy"
    lines = [f"name: {_inline(name)}", *env_lines]
    lines += ["data:", f"  path: {_inline(_as_seen_from(folder, log))}"]
    text = "\n".join([*lines, *_guesses(guessed, columns), ""])
    if is_plant:
        return f"{text}{_FOR_A_PLANT}{_limits(roles, guessed.roles.get('exogenous', []))}"
    training = _FOR_IMAGES if summary and summary.images else _TO_TUNE
    if guessed.roles and not env:
        text += _WITHOUT_SIMULATOR
    return f"{text}\n{'' if env else _WITHOUT_ENV}{training}"


def _env_lines(env: str, summary: LogSummary | None, problems: list[str]) -> list[str]:
    """With episodes as short as the log's, where the gate could not otherwise compare the two."""
    from rlpipe.envs.make import describe_env

    try:
        limit = describe_env(EnvSettings(id=env)).max_episode_steps or 0
    except InputError as error:  # The log names it, and its extra may be missing.
        problems.append(str(error))
        limit = 0
    steps = round(summary.lengths.get("median", 0)) if summary and not summary.terminals else 0
    if not 0 < steps < limit / 2:
        return [f"env: {_inline(env)}"]
    why = f"as in the log, so that the gate can compare with it. Its own is {limit}."
    return ["env:", f"  id: {_inline(env)}", f"  max_episode_steps: {steps}  # {why}"]


def _can_be_simulated(summary: LogSummary) -> bool:
    amounts = summary.action.startswith("continuous")
    return (
        amounts and not (summary.terminals or summary.images) and summary.rows >= _FEWEST_PLANT_ROWS
    )


def _try(data: DataSettings, env: EnvSettings | None) -> tuple[LogSummary | None, list[str]]:
    """What is wrong inside a log is mended in the pipeline file, so that is still written."""
    from rlpipe.ingest.convert import inspect

    try:
        summary = inspect(data, env)
    except InputError as error:
        return None, [str(error)]
    worth_saying = ("stand-in", "quality-column")
    found = summary.findings
    return summary, [f.message for f in found if f.level == "error" or f.kind in worth_saying]


def _guesses(guessed: "Guess", columns: list[str]) -> list[str]:
    lines = []
    if columns:
        listed = f"Its {'tags' if 'tag' in guessed.roles else 'columns'} are {some(columns, 300)}."
        lines += textwrap.wrap(listed, 100, initial_indent="  # ", subsequent_indent="  # ")
    if guessed.roles:
        lines.append("  columns:")
    for role, meaning in _MEANINGS.items():
        if role in guessed.roles:
            lines.append(f"    {role}: {_inline(guessed.roles[role])}  # guess: {meaning}")
    if guessed.reward:
        lines.append(f"  reward: {_inline(guessed.reward)}  # guess: what makes a step good")
    if guessed.hold:
        lines.append(f"  hold: {_inline(guessed.hold)}  # guess: logged only when they change")
    return lines


def _limits(roles: dict[str, list[str]], exogenous: list[str]) -> str:
    moved = [name for name in roles.get("observation", []) if name not in exogenous]
    examples = [(name, "max_move: 5") for name in roles.get("action", [])[:1]]
    examples += [(name, "max: 85") for name in moved[:1]]
    lines = [f"#   {_inline(name)}: {{{limit}}}\n" for name, limit in examples]
    return "".join(["# limits:  # the numbers are examples\n", *lines])


def _inline(value: str | list[str]) -> str:
    """YAML on one line, whatever a name holds."""
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if not value.isprintable():
        return json.dumps(value)
    plain = re.fullmatch(r"-?[^\W\d][\w./*() +-]*", value) and yaml.safe_load(value) == value
    return value if plain else json.dumps(value, ensure_ascii=False)


def _as_seen_from(folder: Path, log: str) -> str:
    """Relative if the log lies in the folder, so that the two can move together."""
    path, home = Path(log).expanduser().absolute(), folder.absolute()
    if is_url(log) or not (path.exists() or glob.has_magic(log)):  # a URL or a Minari id
        return log
    return str(path.relative_to(home) if path.is_relative_to(home) else path)
