"""From JSON lines of prompts and responses to a checked corpus."""

import math
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.config.language import LanguagePipeline, TextData
from rlpipe.errors import EnvError, InputError
from rlpipe.formulas.columns import plain
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.findings import Findings, Level, LogSummary, Place, SourceSummary, log_warnings
from rlpipe.ingest.readers import json_lines
from rlpipe.ingest.readers.probe import format_of
from rlpipe.ingest.sources import Logs, Source
from rlpipe.language.corpus import Line, write_corpus
from rlpipe.language.reward import Reward
from rlpipe.progress import Progress
from rlpipe.text import count, some

_FIELDS = "passed to env.reward"
_JSON = ("json_lines", "rllib")
_USUAL = {
    "prompt": ("prompt", "question", "instruction", "query", "input"),
    "response": ("response", "completion", "output"),
    "reward": ("reward", "score"),
}


def read(
    logs: Logs, settings: LanguagePipeline, out: Path | None, progress: Progress
) -> LogSummary:
    findings, reward = Findings(), Reward(settings.env)
    files = [_File(source, settings.data, findings) for source in logs.files + logs.experience]
    lines = [line for file in files[: len(logs.files)] for line in file.lines]
    lines = lines[-(settings.data.window.episodes or 0) :]
    lines += [line for file in files[len(logs.files) :] for line in file.lines]
    if not lines:
        findings.add("error", "empty", "No line has a prompt.")
    if out:
        findings.refuse_errors()
    lines = _with_rewards(lines, reward, findings, progress)
    rewards = np.array([line.reward for line in lines if line.response is not None])
    if out:
        write_corpus(out, lines)
        log_warnings(findings.as_list())
    return findings.summary(
        rewards,
        np.ones(len(rewards)),
        [file.summary for file in files],
        transitions=len(lines),
        observation_size=None,
        action="text",
        terminals=len(rewards),
    )


def _with_rewards(
    lines: list[Line], reward: Reward, findings: Findings, progress: Progress
) -> list[Line]:
    answered = [line for line in lines if line.response is not None]
    missing = sum(line.reward is None for line in answered)
    if missing:
        mixed = missing < len(answered)
        text = f"{count(missing, 'response')} without a reward are scored by env.reward."
        text += " The logged rewards must be on its scale." if mixed else ""
        findings.add("warning" if mixed else "info", "computed-rewards", text)
    try:
        for line in lines[:1]:  # A mistake in the function should not wait for training.
            reward(line, line.response or "")
        scored = []
        for line in lines:
            if line.response is not None and line.reward is None:
                line = line._replace(reward=reward(line, line.response)["reward"])
            scored.append(line)
            progress("ingest", len(scored), len(lines))
    except EnvError as error:
        raise InputError(f"env.reward: {error}") from error
    return scored


class _File:
    def __init__(self, source: Source, data: TextData, findings: Findings) -> None:
        self._data, self._findings = data, findings
        self._roles: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.lines: list[Line] = []
        self.summary = SourceSummary(file=source.label, format="JSON lines", rows=0)
        with source.being_read():
            self._read(source)
        self.summary.roles = {role: list(keys) for role, keys in self._roles.items() if keys}
        for role, key in data.columns:
            rivals = [name for name in self._roles[_FIELDS] if plain(name) in _USUAL[role]]
            if rivals and not key:
                text = (
                    f"the {role} is read from {some(list(self._roles[role]))} alone, although "
                    f"{some(rivals)} could be meant. data.columns.{role} decides."
                )
                findings.add("warning", "column-guess", text, Place(file=source.label))
            if key and role not in self._roles and self.lines:
                text = f"no line has {key!r}, which data.columns.{role} names."
                findings.add("warning", "column-guess", text, Place(file=source.label))

    def _read(self, source: Source) -> None:
        data = self._data
        if source.path.is_dir() or format_of(source.path, data.encoding) not in _JSON:
            raise InputError('it should be JSON lines, each like {"prompt": ..., "response": ...}.')
        limits = DataSettings(**data.model_dump(exclude={"columns"}))
        with tempfile.TemporaryDirectory(prefix="rlpipe-") as scratch:
            writer = DecodedFileWriter(Path(scratch, "records"), limits)
            for number, row in json_lines.objects_in(source.path, writer):
                self.summary.rows += 1
                try:
                    self.lines.append(self._line(row))
                except ValueError as error:
                    where = {"line" if writer.header.lines else "row": number}
                    self._refuse(str(error), Place(file=source.label, **where))

    def _refuse(self, why: str, place: Place) -> None:
        level: Level = "error" if self._data.bad_rows == "error" else "warning"
        advice = " Mend it, or set data.bad_rows to drop_rows." if level == "error" else ""
        self._findings.add(level, "bad-rows", why + advice, place)
        self._findings.drop(1, "a bad value")

    def _line(self, row: dict[str, Any]) -> Line:
        if not row:
            raise ValueError("it is not JSON, or no object with a key for each field.")
        fields, by_name = dict(row), {plain(key): key for key in reversed(row)}
        values = {}
        for role, usual in _USUAL.items():
            given = getattr(self._data.columns, role)
            names = [plain(given), role] if given else usual
            key = given if given in row else next((by_name[n] for n in names if n in by_name), None)
            if key in fields:
                self._roles[role][key] = None
                values[role] = fields.pop(key)
        self._roles[_FIELDS].update(dict.fromkeys(list(fields)[:24]))
        prompt, response = values.get("prompt"), values.get("response")
        if not (isinstance(prompt, str) and prompt.strip()):
            raise ValueError(
                f"it has no prompt as text, among {some(list(row))}. "
                "data.columns.prompt names the key."
            )
        if type(response) is int:
            response = str(response)
        if not isinstance(response, str | None):
            raise ValueError("the response is not text.")
        try:
            (prompt + (response or "")).encode()
        except UnicodeError:
            raise ValueError("its text holds half of a surrogate pair.") from None
        return Line(prompt, fields, response, _number(values.get("reward")))


def _number(value: Any) -> float | None:
    if value is None or value == "":
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"the reward {value!r:.40} is not a finite number.")
