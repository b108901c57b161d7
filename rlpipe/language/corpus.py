"""A language model's dataset: prompts, each perhaps with a logged response and its reward."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rlpipe.errors import InputError
from rlpipe.store.documents import refuse_newer
from rlpipe.validation.rounds import PURPOSES, Purpose

FORMAT = 1
_DESCRIPTION, _LINES = "corpus.json", "lines.jsonl"


class Line(NamedTuple):
    prompt: str
    fields: dict[str, Any]
    """The line's other keys, for the reward function."""
    response: str | None = None
    reward: float | None = None


def write_corpus(folder: Path, lines: Iterable[Line]) -> None:
    (folder / _DESCRIPTION).write_text(json.dumps({"format": FORMAT}))
    with (folder / _LINES).open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def read_corpus(folder: Path) -> list[Line]:
    found = json.loads((folder / _DESCRIPTION).read_bytes())["format"]
    refuse_newer(found, FORMAT, f"The dataset in {folder}")
    with (folder / _LINES).open() as file:
        return [Line(*json.loads(text)) for text in file]


def purpose_of(prompt: str, holdout: float) -> Purpose | None:
    """None for training. It goes by the words alone, so new logs never move a prompt."""
    digest = hashlib.sha256(" ".join(prompt.casefold().split()).encode()).digest()
    if int.from_bytes(digest[:8]) / 2**64 >= holdout:
        return None
    return PURPOSES[int.from_bytes(digest[8:16]) % len(PURPOSES)]


def lines_for(purpose: Purpose | None, lines: Iterable[Line], holdout: float) -> list[Line]:
    return [line for line in lines if purpose_of(line.prompt, holdout) == purpose]


def prompts_for(purpose: Purpose | None, lines: list[Line], holdout: float) -> list[Line]:
    """Each prompt once, with the fields of its first line."""
    firsts: dict[str, Line] = {}
    for line in lines_for(purpose, lines, holdout):
        firsts.setdefault(line.prompt, Line(line.prompt, line.fields))
    if len(firsts) < 2:
        raise InputError(
            f"Only {len(firsts)} of the log's prompts fall to {purpose or 'training'}, and at "
            f"least 2 are needed. Add prompts, or change `validation.holdout` from {holdout:g}."
        )
    return list(firsts.values())
