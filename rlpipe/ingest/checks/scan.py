"""The first pass over a log: which rows are bad, and which lead to the next."""

from collections import defaultdict

import numpy as np

from rlpipe.data.arrays import LOST, Array, Flags, apart, hash_rows
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.log import Log
from rlpipe.spaces.specs import mask_entries

NOT_FINITE = "a value is missing or not finite"
READING_LOST = "a reading is lost"
_FLAGS = ("terminated", "truncated", "done")


class Scan:
    def __init__(self, log: Log, task: Task) -> None:
        self._is_table, self._task = log.header.table, task
        self.bad = np.zeros(len(log), bool)
        self.blind = np.zeros_like(self.bad)
        """The row's observation cannot be used, not even as the row before's next one."""
        self.lost_next = np.zeros_like(self.bad)
        """The stored next observation cannot be used."""
        self.jumps = np.zeros_like(self.bad)
        """The stored next observation is not the following row's observation."""
        self.lost = np.zeros_like(self.bad)
        """It has a reading that is known to be lost, which is no error."""
        self.hashes = np.zeros(len(log), np.uint64)
        self.faults: dict[tuple[str, str], list[tuple[Array, Array]]] = defaultdict(list)
        """By role and text: the rows that have it, and the first entry of each that does."""
        for block, rows, following in log.blocks():
            self._add(block, rows, following)
        self.bad |= self.blind

    def _record(self, block: slice, role: str, text: str, wrong: Flags) -> Flags:
        wrong = wrong.reshape(len(wrong), -1)
        if not wrong.any():
            return np.zeros(len(wrong), bool)
        rows = np.asarray(wrong.any(1))
        self.faults[role, text].append((np.flatnonzero(rows) + block.start, wrong[rows].argmax(1)))
        return rows

    def _missing(self, block: slice, role: str, values: Array, wrong: Flags) -> Flags:
        if not (self._is_table and wrong.any()):
            return self._record(block, role, NOT_FINITE, wrong)
        lost = self._record(block, role, READING_LOST, wrong & (values == LOST))
        self.lost[block] |= lost
        return lost | self._record(block, role, NOT_FINITE, wrong & (values != LOST))

    def _add(self, block: slice, rows: dict[str, Array], following: dict[str, Array]) -> None:
        task, bad = self._task, self.bad[block]
        acting = ~rows["idle"] if "idle" in rows else np.ones(len(rows["action"]), bool)
        for role in filter(rows.__contains__, ("observation", "mask")):
            self.blind[block] |= self._missing(block, role, rows[role], ~np.isfinite(rows[role]))
        for role in filter(rows.__contains__, ("action", "reward", *_FLAGS)):
            values = rows[role].reshape(len(acting), -1)
            wrong = ~(np.abs(values) <= np.finfo(np.float32).max) & acting[:, None]
            bad |= self._missing(block, role, values, wrong)
            if role in _FLAGS:
                wrong = (values != 0) & (values != 1) & np.isfinite(values)
                bad |= self._record(block, role, "a flag is neither 0 nor 1", wrong)
        if task.action.kind == "discrete":
            for text, wrong in _wrong_choices(rows, task):
                bad |= self._record(block, "action", text, wrong & acting & ~bad)
        for column, part in enumerate((task.permitted or task.action).parts):
            if part.values and (task.action.kind != "discrete" or part != task.action.parts[0]):
                values = rows["action"]
                if values.shape[1] > task.action.columns:
                    values = choices_of(values, task)[:, None] + task.action.start
                wrong = np.zeros(values.shape, bool)
                wrong[:, column] = ~part.has(values[:, column]) & acting & ~bad
                text = f"the value does not fit {task.action.labels[column]}, which is {part}"
                bad |= self._record(block, "action", text, wrong)
        if "next_observation" in rows:
            stored, seen = rows["next_observation"], following["observation"]
            wrong = ~np.isfinite(stored) & acting[:, None]
            self.lost_next[block] = self._missing(block, "next_observation", stored, wrong)
            differs = np.flatnonzero((stored != seen).any(1))
            self.jumps[block][differs] = apart(stored[differs], seen[differs])
        self.hashes[block] = hash_rows(rows["observation"]) * np.uint64(31)
        self.hashes[block] += hash_rows(rows["action"])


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
