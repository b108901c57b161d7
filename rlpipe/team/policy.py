"""A trained team as a plain function of its agents' observations."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlpipe.policy.bodies import Factory
from rlpipe.policy.policy import Policy, frozen_agent
from rlpipe.team.networks import TeamAgent
from rlpipe.team.roster import Roster


class TeamPolicy(Policy):
    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """From PettingZoo's observations, and its infos if they hold masks, to a dict of choices.

        An agent's choice depends on its own observation alone, so any of them may be left out.
        """
        if not isinstance(observation, Mapping):
            return super().__call__(observation)
        roster = Roster.of(self.spaces)
        choices = super().__call__(roster.vector(observation, mask or {}))
        return {agent: int(choices[roster.agents.index(str(agent))]) for agent in observation}


def load_team(path: Path, device: str, factory: Factory | None) -> TeamPolicy:
    agent = frozen_agent(path, device, factory, TeamAgent)
    return TeamPolicy(agent.header.spaces, agent.policy, agent.scaler)
