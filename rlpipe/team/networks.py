"""A team's networks: one Q network that every agent shares, and a mixer for training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torchrl.modules import QMixer, VDNMixer

from rlpipe.policy.agent import Agent, frozen_copy
from rlpipe.policy.bodies import Factory, make_body
from rlpipe.policy.discrete import FORBIDDEN
from rlpipe.policy.header import Header
from rlpipe.policy.policy import Policy, frozen_agent
from rlpipe.policy.scaler import Scaler
from rlpipe.team.roster import Roster, TeamHeader


class TeamScaler(Scaler):
    """It leaves masks and choices as they are."""

    def __init__(self, header: TeamHeader) -> None:
        super().__init__(header)
        roster = Roster.of(header.spaces)
        roster.blocks(self.mean)[:, : roster.choices] = 0
        roster.blocks(self.std)[:, : roster.choices] = 1

    def action(self, raw: Tensor, seen: Tensor | None = None) -> Tensor:
        return raw

    def raw_action(self, scaled: Tensor, seen: Tensor | None = None) -> Tensor:
        return scaled


class TeamCritics(nn.Module):
    """Q_i(o_i, ·) from an agent's own observation and its number. Only training mixes them."""

    identities: Tensor

    def __init__(self, header: TeamHeader, factory: Factory | None) -> None:
        super().__init__()
        self.roster = roster = Roster.of(header.spaces)
        network, agents = header.network, len(roster.agents)
        self.body = make_body("critic", header.inputs, roster.choices, network, factory)
        self.register_buffer("identities", torch.eye(agents), persistent=False)
        self.mixer: Any = None
        if network.mixer == "vdn":
            self.mixer = VDNMixer(agents, "cpu")
        elif network.mixer == "qmix":
            self.mixer = QMixer(
                (header.spaces.observation.size,), network.mixer_width, agents, "cpu"
            )

    def allowed(self, state: Tensor) -> Tensor:
        """`(rows, agents, choices)`"""
        allowed: Tensor = self.roster.blocks(state)[..., : self.roster.choices] > 0
        return allowed

    def every(self, state: Tensor) -> Tensor:
        """`(critics, rows, agents, choices)`, the forbidden ones included."""
        seen = self.roster.blocks(state)[..., self.roster.choices :]
        inputs = torch.cat([seen, self.identities.expand(len(state), -1, -1)], -1)
        values: Tensor = self.body(inputs.flatten(0, 1))
        return values.reshape(len(values), *seen.shape[:2], -1)

    def chosen(self, every: Tensor, state: Tensor, action: Tensor) -> Tensor:
        """`(critics, rows, agents)`, and 0 for an agent that is inactive."""
        index = action.long()[None, :, :, None].expand(len(every), -1, -1, -1)
        return every.gather(-1, index).squeeze(-1) * self.allowed(state).any(-1)

    def mixed(self, chosen: Tensor, state: Tensor) -> Tensor:
        """The team's value as `(critics, rows, 1)`. With no mixer, each agent's own."""
        if self.mixer is None:
            return chosen
        states = [state.expand(len(chosen), -1, -1).contiguous()] if self.mixer.needs_state else []
        total: Tensor = self.mixer(chosen[..., None].contiguous(), *states)
        return total

    def best(self, scores: Tensor, state: Tensor) -> Tensor:
        return scores.masked_fill(~self.allowed(state), FORBIDDEN).argmax(-1).float()

    def act(self, state: Tensor) -> Tensor:
        return self.best(self.every(state).mean(0), state)

    def at_random(self, state: Tensor, random: np.random.Generator) -> Tensor:
        scores = random.random((len(state), len(self.roster.agents), self.roster.choices))
        return self.best(torch.from_numpy(scores).to(state), state)


class TeamAgent(Agent):
    described_by: ClassVar[type[Header]] = TeamHeader
    header: TeamHeader

    def _build(self, factory: Factory | None) -> None:
        self.scaler = TeamScaler(self.header)
        self.critics = TeamCritics(self.header, factory)
        self.target_critics = frozen_copy(self.critics)
        self.__dict__["actor"] = self.critics  # not as a submodule, or it would be saved twice

    @torch.no_grad()
    def start_values_at(self, level: float) -> None:
        mixer = self.header.network.mixer
        for critics in (self.critics, self.target_critics):
            if mixer == "qmix":
                critics.mixer.V[-1].bias.fill_(level)
            else:
                sharing = len(critics.roster.agents) if mixer == "vdn" else 1
                critics.body.layer(-1)[1].fill_(level / sharing)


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
