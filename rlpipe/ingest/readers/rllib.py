"""RLlib's JSON, with a batch of steps on each line. Its files of single steps are plain tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlpipe.data.arrays import check_lengths
from rlpipe.errors import InputError
from rlpipe.ingest.decoded import DecodedFileWriter
from rlpipe.ingest.readers.json_lines import JsonRow, load_steps, objects_in
from rlpipe.text import some

ALIGNED = ("obs", "new_obs", "actions", "rewards", "eps_id", "dones", "terminateds", "truncateds")


def read(path: Path, writer: DecodedFileWriter) -> None:
    load_steps(_steps(path, writer), writer)
    writer.header.format = "RLlib JSON"


def _steps(path: Path, writer: DecodedFileWriter) -> Iterator[JsonRow]:
    for line, batch in objects_in(path, writer):
        if batch.get("type") == "MultiAgentBatch":
            policies = batch.get("policy_batches")
            if not isinstance(policies, dict) or len(policies) != 1:
                raise InputError(
                    f"line {line} holds the steps of several policies "
                    f"({some(list(policies or ()))}), and only one agent is supported."
                )
            (batch,) = policies.values()
        actions = batch.get("actions")
        steps = len(actions) if isinstance(actions, list) else 1
        columns = {name: _per_step(values, steps) for name, values in batch.items()}
        lengths = {name: len(columns[name]) for name in ALIGNED if name in columns}
        check_lengths(lengths, steps, f"line {line}: ")
        columns = {name: values for name, values in columns.items() if len(values) == steps}
        columns.pop("type", None)
        for step in range(steps):
            yield line, {name: values[step] for name, values in columns.items()}


def _per_step(values: Any, steps: int) -> list[Any]:
    if isinstance(values, dict):  # A dict observation holds a list for each key.
        inner = {key: _per_step(each, steps) for key, each in values.items()}
        return [dict(zip(inner, row, strict=True)) for row in zip(*inner.values(), strict=False)]
    return values if isinstance(values, list) else [values] * steps
