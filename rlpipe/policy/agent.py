"""Everything that a checkpoint holds, and its one file."""

import copy
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from rlpipe.errors import InputError
from rlpipe.policy.header import METADATA_KEY, Header, checkpoint_file, read_header
from rlpipe.policy.networks import Actor, Critics, Value
from rlpipe.policy.scaler import Scaler

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


class Agent(nn.Module):
    """The same networks serve every algorithm, so a handoff is a copy and not a translation."""

    def __init__(self, header: Header) -> None:
        super().__init__()
        self.header = header
        observations, actions = header.spaces.observation.size, header.spaces.action.size
        self.scaler = Scaler(header)
        self.actor = Actor(observations, actions, header.network)
        self.critics = Critics(observations, actions, header.network)
        self.target_critics = frozen_copy(self.critics)
        self.value = Value(observations, header.network)

    @torch.no_grad()
    def start_values_at(self, level: float) -> None:
        """Begin at the log's typical value, which targets take thousands of updates to reach."""
        for network in (self.critics, self.target_critics, self.value):
            network.body.layer(-1)[1].fill_(level)


def save_agent(path: Path, header: Header, weights: dict[str, torch.Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    path.write_bytes(save(tensors, metadata={METADATA_KEY: header.model_dump_json()}))


def load_agent(path: str | Path) -> Agent:
    """A checkpoint's agent, on the CPU."""
    file = checkpoint_file(path)
    header = read_header(file)
    try:
        weights = load_file(file)
        _check_size(header, weights)
        with torch.random.fork_rng(devices=[]):
            agent = Agent(header)
        agent.load_state_dict(weights)
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{file} is damaged: {error}") from None
    return agent


def _check_size(header: Header, weights: dict[str, torch.Tensor]) -> None:
    """A header must not make us allocate far more than its file holds."""
    widths = [header.spaces.observation.size, *header.network.hidden]
    least = header.network.critics * sum(a * b for a, b in pairwise(widths))
    if max(least, header.spaces.action.size) > sum(map(torch.numel, weights.values())):
        raise RuntimeError("its header describes larger networks than it holds")
