"""A team as one ONNX file, which each agent can run by itself."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.policy.bodies import Factory
from rlpipe.policy.discrete import FORBIDDEN
from rlpipe.policy.export import traced, verify
from rlpipe.policy.graphs import held_unless_finite
from rlpipe.spaces.action import Part
from rlpipe.team.networks import TeamPolicy, load_team
from rlpipe.team.roster import Roster

_PROBES = 128


class _OneAgent(nn.Module):
    def __init__(self, policy: TeamPolicy, roster: Roster) -> None:
        super().__init__()
        critics: Any = policy.module.actor
        scaler = policy.module.scaler
        self.body, self.identities = critics.body, critics.identities
        self.mean, self.std = (
            roster.blocks(t)[:, roster.choices :] for t in (scaler.mean, scaler.std)
        )
        self.own = torch.from_numpy(roster.own_choices)

    def forward(
        self, observation: Tensor, agent: Tensor, action_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        scaled = (observation - self.mean[agent]) / self.std[agent]
        scores: Tensor = self.body(torch.cat([scaled, self.identities[agent]], 1)).mean(0)
        choice = scores.masked_fill(action_mask * self.own[agent] <= 0, FORBIDDEN).argmax(1)
        return choice, held_unless_finite(observation, scores)


def to_onnx(checkpoint: Path, factory: Factory | None) -> bytes:
    """The file's content, once onnxruntime has given the checkpoint's choices with it."""
    policy = load_team(checkpoint, "cpu", factory)
    roster = Roster.of(policy.spaces)
    scaler, random = policy.module.scaler, np.random.default_rng(0)
    vectors = random.normal(scaler.mean, scaler.std, (_PROBES, len(scaler.mean))).astype(np.float32)
    blocks = roster.blocks(vectors)
    masks = blocks[..., : roster.choices]
    masks[:] = roster.own_choices * (random.random(masks.shape) < 0.8)
    inputs = {
        "observation": blocks[..., roster.choices :].reshape(-1, roster.width),
        "agent": np.tile(np.arange(len(roster.agents)), _PROBES),
        "action_mask": masks.reshape(-1, roster.choices),
    }
    metadata = {
        "format": 1,
        "agents": roster.agents,
        "observation_sizes": roster.sizes,
        "choices": roster.counts,
    }
    content = traced(_OneAgent(policy, roster), inputs, ["action", "status"], metadata, checkpoint)
    choice = Part.choice(range(roster.choices))
    verify(content, inputs, policy.on_windows(vectors).ravel(), [choice])
    return content
