"""Recording a team, and writing its dataset as a table with a row for each agent at each step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rlpipe.data.arrays import Array
from rlpipe.data.dataset import Dataset
from rlpipe.data.writers import Writers, write_tables
from rlpipe.envs.worker import Step
from rlpipe.spaces.specs import Spaces
from rlpipe.team.roster import Roster

if TYPE_CHECKING:
    from rlpipe.policy.policy import Policy


def chooser(
    spaces: Spaces, policy: "Policy | None", noise: float, random: np.random.Generator
) -> Callable[[Step], Array]:
    """`noise` is each agent's chance of a random choice."""
    roster = Roster.of(spaces)

    def choose(step: Step) -> Array:
        allowed = roster.blocks(step.observation)[:, : roster.choices]
        anything: Array = (allowed * (1 + random.random(allowed.shape))).argmax(1)
        if policy is None:
            return anything
        return np.where(random.random(len(allowed)) < noise, anything, policy(step.observation))

    return choose


def _as_table(dataset: Dataset) -> Any:
    """The dataset knows the team's reward alone, so the active agents share it equally."""
    roster, layout, table = Roster.of(dataset.spaces), dataset.layout, np.asarray(dataset.table)
    now, after = (roster.blocks(table[:, s]) for s in (layout.observation, layout.next_observation))
    active, active_next = (view[..., : roster.choices].any(-1) for view in (now, after))
    row, agent = np.nonzero(active)
    starts = dataset.episodes["start"]
    episode = np.searchsorted(starts, row, "right") - 1
    columns = {
        "episode": episode,
        "step": row - starts[episode],
        "agent": np.array(roster.agents)[agent],
        "action": table[:, layout.action][active].astype(np.int64),
        "reward": table[row, layout.reward] * np.float32(len(roster.agents) / active.sum(1)[row]),
        "terminated": ~active_next[active],
        "truncated": active_next[active] & (table[row, layout.last] > 0),
    }
    for prefix, view in (("", now[active]), ("next_", after[active])):
        vectors = {"obs": view[:, roster.choices :], "action_mask": view[:, : roster.choices] > 0}
        for name, values in vectors.items():
            columns |= {f"{prefix}{name}_{n}": np.array(each) for n, each in enumerate(values.T)}
    return pa.table(columns)


WRITERS: Writers = dict.fromkeys(
    (".parquet", ".csv", ".jsonl"),
    lambda dataset, path, _: write_tables(iter([_as_table(dataset)]), path),
)
