"""A team as one decision maker: every agent's view in one vector, and a choice for each.

The vector has an equal block for each agent: its allowed choices, its observation, and zeros up to
the widest one. An agent that is inactive has a block of zeros, and so no choice.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rlpipe.config.pipeline import KindName
from rlpipe.config.team import TeamNetwork
from rlpipe.errors import InputError
from rlpipe.policy.header import Header
from rlpipe.spaces.nesting import leaves_of
from rlpipe.spaces.specs import Floats, Spaces

MASK = "action_mask"


@dataclass(frozen=True)
class Roster:
    agents: tuple[str, ...]
    sizes: tuple[int, ...]
    """Of each agent's own observation."""
    counts: tuple[int, ...]
    """Of each agent's own choices."""

    @classmethod
    def of(cls, spaces: Spaces) -> "Roster":
        sizes = [part.size for part in spaces.observation.parts if part.path[-1] == "observation"]
        counts = [int(highest) + 1 for highest in spaces.action.high]
        return cls(spaces.action.names or (), tuple(sizes), tuple(counts))

    @property
    def width(self) -> int:
        return max(self.sizes)

    @property
    def choices(self) -> int:
        return max(self.counts)

    @property
    def own_choices(self) -> Floats:
        """`(agents, choices)`: 1 for each that the agent has at all."""
        return (np.arange(self.choices) < np.array(self.counts)[:, None]).astype(np.float32)

    def blocks(self, vectors: Any) -> Any:
        """An array or a tensor, as `(..., agents, choices + width)`."""
        return vectors.reshape(*vectors.shape[:-1], len(self.agents), self.choices + self.width)

    def vector(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Floats:
        """From what PettingZoo gives for the active agents."""
        blocks = np.zeros((len(self.agents), self.choices + self.width), np.float32)
        for agent, seen in observations.items():
            if str(agent) not in self.agents:
                raise InputError(f"The team has no agent {agent!r}, only {list(self.agents)}.")
            place = self.agents.index(str(agent))
            size, count = self.sizes[place], self.counts[place]
            mask = seen.get(MASK) if isinstance(seen, Mapping) else None
            if mask is None:
                mask = (infos.get(agent) or {}).get(MASK, np.ones(count))
            parts = [part for path, part in leaves_of(seen) if path[:1] != (MASK,)]
            values = np.concatenate([np.asarray(part, np.float32).ravel() for part in parts])
            if (values.size, np.size(mask)) != (size, count):
                raise InputError(
                    f"{agent} observes {values.size} values and has {np.size(mask)} choices, "
                    f"where {size} and {count} are expected."
                )
            blocks[place, :count] = np.asarray(mask) > 0
            blocks[place, self.choices : self.choices + size] = values
        return blocks.ravel()


class TeamHeader(Header):
    of_kind: ClassVar[KindName | None] = "team"

    network: TeamNetwork

    @property
    def inputs(self) -> int:
        roster = Roster.of(self.spaces)
        return roster.width + len(roster.agents)
