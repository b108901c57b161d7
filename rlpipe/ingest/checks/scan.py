"""The first pass over a log: which rows are bad, and which lead to the next."""

from dataclasses import dataclass, field

import numpy as np

from rlpipe.data.arrays import LOST, Array, Flags, hash_rows
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.log import Log
from rlpipe.spaces.specs import mask_entries

NOT_FINITE = "a value is missing or not finite"
READING_LOST = "a reading is lost"


@dataclass
class Fault:
    role: str
    text: str
    blocks: list[tuple[Array, Array]] = field(default_factory=list)
    """Rows that have it, and the first entry of each that does."""


@dataclass
class Scan:
    blind: Flags
    """The row's observation cannot be used, not even as the row before's next one."""
    bad: Flags
    lost_next: Flags
    """The stored next observation cannot be used."""
    jumps: Flags
    """The stored next observation is not the following row's observation."""
    lost: Flags
    """It has a reading that is known to be lost, which is no error."""
    hashes: Array
    is_table: bool
    faults: dict[tuple[str, str], Fault] = field(default_factory=dict)

    def record(self, block: slice, role: str, text: str, wrong: Flags) -> Flags:
        wrong = wrong.reshape(len(wrong), -1)
        if not wrong.any():
            return np.zeros(len(wrong), bool)
        rows = np.asarray(wrong.any(1))
        fault = self.faults.setdefault((role, text), Fault(role, text))
        fault.blocks.append((np.flatnonzero(rows) + block.start, wrong[rows].argmax(1)))
        return rows

    def record_missing(self, block: slice, role: str, values: Array, wrong: Flags) -> Flags:
        if not (self.is_table and wrong.any()):
            return self.record(block, role, NOT_FINITE, wrong)
        lost = self.record(block, role, READING_LOST, wrong & (values == LOST))
        self.lost[block] |= lost
        return lost | self.record(block, role, NOT_FINITE, wrong & (values != LOST))


def scan(log: Log, task: Task) -> Scan:
    blind, bad, lost_next, jumps, lost = np.zeros((5, len(log)), bool)
    found = Scan(
        blind, bad, lost_next, jumps, lost, np.zeros(len(log), np.uint64), log.header.table
    )
    for block, rows, following in log.blocks():
        acting = ~rows["idle"] if "idle" in rows else np.ones(len(rows["action"]), bool)
        for role in ("observation", "mask"):
            if role in rows:
                blind[block] |= found.record_missing(
                    block, role, rows[role], ~np.isfinite(rows[role])
                )
        for role in ("action", "reward", "terminated", "truncated", "done"):
            if role in rows:
                values = rows[role].reshape(len(acting), -1)
                wrong = ~(np.abs(values) <= np.finfo(np.float32).max) & acting[:, None]
                bad[block] |= found.record_missing(block, role, values, wrong)
                if role not in ("action", "reward"):
                    wrong = (values != 0) & (values != 1) & np.isfinite(values)
                    bad[block] |= found.record(block, role, "a flag is neither 0 nor 1", wrong)
        if task.action.kind == "discrete":
            for text, wrong in _wrong_choices(rows, task):
                bad[block] |= found.record(block, "action", text, wrong & acting & ~bad[block])
        for column, part in enumerate((task.permitted or task.action).parts):
            if part.values and (task.action.kind != "discrete" or part != task.action.parts[0]):
                values = rows["action"]
                if values.shape[1] > task.action.columns:
                    values = choices_of(values, task)[:, None] + task.action.start
                wrong = np.zeros(values.shape, bool)
                wrong[:, column] = ~part.has(values[:, column]) & acting & ~bad[block]
                text = f"the value does not fit {task.action.labels[column]}, which is {part}"
                bad[block] |= found.record(block, "action", text, wrong)
        if "next_observation" in rows:
            stored, seen = rows["next_observation"], following["observation"]
            wrong = ~np.isfinite(stored) & acting[:, None]
            lost_next[block] = found.record_missing(block, "next_observation", stored, wrong)
            differs = np.flatnonzero((stored != seen).any(1))
            with np.errstate(invalid="ignore"):
                apart = np.abs(stored[differs] - seen[differs]) > 1e-5 + 1e-4 * abs(seen[differs])
            jumps[block][differs] = apart.any(1)
        found.hashes[block] = hash_rows(rows["observation"]) * np.uint64(31)
        found.hashes[block] += hash_rows(rows["action"])
    bad |= blind
    return found


def choices_of(actions: Array, task: Task) -> Array:
    """Discrete actions counted from 0, whether they are logged as numbers or one-hot."""
    return actions.argmax(1) if actions.shape[1] > 1 else actions[:, 0] - task.action.start


def masks_of(rows: dict[str, Array], task: Task, prefix: str = "") -> Array | None:
    if f"{prefix}mask" in rows:
        return rows[f"{prefix}mask"] > 0
    entries = mask_entries(task.observation, task.action)
    if entries and f"{prefix}observation" in rows:
        return rows[f"{prefix}observation"][:, entries] > 0
    return None


def _wrong_choices(rows: dict[str, Array], task: Task) -> list[tuple[str, Flags]]:
    actions, spec = rows["action"], task.action
    choices = choices_of(actions, task)
    if actions.shape[1] > 1:
        valid = ((actions == 1).sum(1) == 1) & ((actions == 0).sum(1) == spec.size - 1)
        faults = [("an action is not one-hot", ~valid)]
    else:
        valid = (choices == np.round(choices)) & (choices >= 0) & (choices < spec.size)
        owner = f" of {task.env_label}" if task.env else ""
        span = f"{spec.start} to {spec.start + spec.size - 1}"
        faults = [(f"an action is not one of the choices{owner}, {span}", ~valid)]
    if (masks := masks_of(rows, task)) is not None:
        allowed = masks[np.arange(len(masks)), np.where(valid, choices, 0).astype(int)]
        faults.append(("an action is one that its mask forbids", valid & ~allowed))
    return faults
