"""Joining the agents' transitions of each step into one of the team's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.data.dataset import Layout
from rlpipe.ingest.findings import Findings
from rlpipe.spaces.specs import Floats
from rlpipe.team.roster import Roster
from rlpipe.text import count


@dataclass(frozen=True)
class Rows:
    """A table's rows, each of one agent."""

    episode: Indices
    """Counted from 0."""
    step: Array
    agent: Indices
    acting: Flags
    """The row has an action, and not only a closing observation."""
    used: Flags
    reward: Array
    packed: Floats
    """The transitions of the rows that are used."""
    layout: Layout


@dataclass(frozen=True)
class Joined:
    table: Floats
    returns: Array
    """Of each episode, over every logged reward."""
    lengths: Indices
    """How many of the table's rows each episode has."""

    @classmethod
    def of(cls, pieces: Sequence["Joined"]) -> "Joined":
        columns = zip(*((each.table, each.returns, each.lengths) for each in pieces), strict=True)
        return cls(*map(np.concatenate, columns))

    def latest(self, episodes: int | None) -> "Joined":
        kept = slice(-(episodes or 0), None)
        start = len(self.table) - int(self.lengths[kept].sum())
        return Joined(self.table[start:], self.returns[kept], self.lengths[kept])


def join(rows: Rows, roster: Roster, layout: Layout, findings: Findings) -> Joined:
    own, agents = rows.layout, len(roster.agents)
    assert own.mask
    assert own.next_mask
    keys, steps = np.unique(
        np.column_stack([rows.episode, rows.step])[rows.acting], axis=0, return_inverse=True
    )
    episode, steps = keys[:, 0].astype(np.int64), steps.ravel()
    active = _active(episode, steps, rows.agent[rows.acting], agents)
    if late := int((~active[np.diff(episode, prepend=-1) > 0].all(1)).sum()):
        text = f"{count(late, 'episode')} begin without some of the agents, who count as inactive."
        findings.add("warning", "late-agents", text)
    each = np.zeros((len(keys), agents, own.width), np.float32)
    usable = np.zeros_like(active)
    where = steps[rows.used[rows.acting]], rows.agent[rows.used]
    each[where], usable[where] = rows.packed, True
    whole = (usable == active).all(1)
    if lacking := int((usable.any(1) & ~whole).sum()):
        text = f"{count(lacking, 'step')} lack a usable row of an active agent, and are left out."
        findings.add("warning", "incomplete-steps", text)
        findings.drop(usable[~whole].sum(), "another agent's row of that step cannot be used")

    def view(mask: slice, observation: slice) -> Floats:
        seen = each[..., observation] * (np.arange(roster.width) < np.array(roster.sizes)[:, None])
        return np.concatenate([each[..., mask] * roster.own_choices, seen], -1)

    now, after = view(own.mask, own.observation), view(own.next_mask, own.next_observation)
    ended, cut = each[..., own.terminated] > 0, each[..., own.last] > 0
    goes_on = np.append(episode[1:] == episode[:-1], False)
    active_next = np.roll(active, -1, 0) & goes_on[:, None]
    after[ended | (goes_on[:, None] & ~active_next)] = 0
    joins = active_next & ~active
    after[joins] = np.roll(now, -1, 0)[joins]

    table = np.empty((len(keys), layout.width), np.float32)
    table[:, layout.observation] = now.reshape(len(keys), layout.observation.stop)
    table[:, layout.next_observation] = after.reshape(len(keys), layout.observation.stop)
    table[:, layout.action] = each[..., own.action.start]
    table[:, layout.reward] = each[..., own.reward].sum(1) / agents
    table[:, layout.terminated] = ~goes_on & (ended == active).all(1)
    table[:, layout.last] = ~(goes_on & np.roll(whole, -1)) | (cut & active_next).any(1)
    episodes = int(rows.episode.max()) + 1
    lengths = np.bincount(episode[whole], minlength=episodes)
    returns = np.bincount(rows.episode, rows.reward * rows.acting) / agents
    return Joined(table[whole], returns[lengths > 0], lengths[lengths > 0])


def _active(episode: Indices, steps: Indices, agent: Indices, agents: int) -> Flags:
    """For each of the team's steps: the agents that are between their first and their last row."""
    first = np.full((episode.max(initial=0) + 1, agents), len(episode))
    last = np.full_like(first, -1)
    np.minimum.at(first, (episode[steps], agent), steps)
    np.maximum.at(last, (episode[steps], agent), steps)
    numbers = np.arange(len(episode))[:, None]
    return np.asarray((first[episode] <= numbers) & (numbers <= last[episode]))
