"""Everything that a checkpoint holds, and its one file."""

import copy
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from rlpipe.errors import InputError
from rlpipe.policy.bodies import FEATURES, Factory, ImageBody
from rlpipe.policy.discrete import ChoiceActor, DiscreteCritics, MixedCritics
from rlpipe.policy.feedback import FeedbackActor, TunedActor
from rlpipe.policy.header import Header, Label, checkpoint_file, read_header
from rlpipe.policy.networks import Actor, Critics, Value
from rlpipe.policy.scaler import Scaler
from rlpipe.policy.seal import check_checkpoint, seal_checkpoint, unsealed_metadata

Network = TypeVar("Network", bound=nn.Module)
Acting = Actor | ChoiceActor | DiscreteCritics


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False)


def same_weights(network: nn.Module, other: nn.Module) -> bool:
    return all(map(torch.equal, network.parameters(), other.parameters()))


class Agent(nn.Module):
    """The same networks serve every algorithm, so a handoff is a copy and not a translation."""

    described_by: ClassVar[type[Header]] = Header

    # Their classes depend on the action's parts.
    actor: Any
    critics: Any
    target_critics: Any
    value: Value

    def __init__(self, header: Header, factory: Factory | None = None) -> None:
        super().__init__()
        self.header = header
        network = header.network
        factory = factory if network.factory else None
        if network.factory and factory is None:
            raise InputError(
                f"This checkpoint's networks came from {network.factory}, and rlpipe imports "
                "nothing that a checkpoint names. Name that factory again: as `network.factory` "
                "in the pipeline file, or as `load_policy(path, factory=...)`."
            )
        self._build(factory)

    def _build(self, factory: Factory | None) -> None:
        header, network = self.header, self.header.network
        action, images = header.spaces.action, header.spaces.observation.images
        history = header.history
        inputs, count = header.inputs + FEATURES * len(images), len(action.amounts)
        self.scaler = Scaler(header)
        mask = self.scaler.choices
        amounts: Actor | None = None
        if history and history.feedback:
            kind = TunedActor if history.loops else FeedbackActor
            amounts = kind(inputs, count, network, factory, history)
        elif count:
            amounts = Actor(inputs, count, network, factory)
        self.actor = (
            ChoiceActor(inputs, action.choices, network, factory, amounts) if mask else amounts
        )
        if self.discrete:
            self.critics = DiscreteCritics(inputs, mask, network, factory)
        elif mask:
            self.critics = MixedCritics(inputs, action, network, factory)
        else:
            self.critics = Critics(inputs, count, network, factory)
        self.value = Value(inputs, network, factory, skipped=mask)
        networks = dict.fromkeys([self.actor, amounts or self.actor, self.critics, self.value])
        for each in networks if images else ():
            each.body = ImageBody(images, history.steps if history else 1, each.body)
        self.target_critics = frozen_copy(self.critics)

    @property
    def discrete(self) -> bool:
        return self.header.spaces.action.kind == "discrete"

    @property
    def policy(self) -> Acting:
        """The network that acts."""
        acting: Acting = self.critics if self.header.greedy else self.actor
        return acting

    @torch.no_grad()
    def start_values_at(self, level: float) -> None:
        """Begin at the log's typical value, which targets take thousands of updates to reach."""
        for network in (self.critics, self.target_critics, self.value):
            network.body.layer(-1)[1].fill_(level)


def save_agent(path: Path, header: Label, weights: dict[str, torch.Tensor]) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    path.write_bytes(save(tensors, unsealed_metadata(header)))
    seal_checkpoint(path)


def load_agent(
    path: str | Path, factory: Factory | None = None, kind: type[Agent] = Agent
) -> Agent:
    """A checkpoint's agent, on the CPU."""
    file = checkpoint_file(path)
    header = read_header(file, kind.described_by)
    check_checkpoint(file, header)
    try:
        weights = load_file(file)
        _check_size(header, weights)
        with torch.random.fork_rng(devices=[]):
            agent = kind(header, factory)
        agent.load_state_dict(weights)
    except (SafetensorError, RuntimeError) as error:
        fault = "does not fit this factory's networks" if header.network.factory else "is damaged"
        raise InputError(f"{file} {fault}: {error}") from None
    return agent


def _check_size(header: Header, weights: dict[str, torch.Tensor]) -> None:
    """A header must not make us allocate far more than its file holds."""
    widths = [header.inputs, *([1] if header.network.factory else header.network.hidden)]
    least = header.network.critics * sum(a * b for a, b in pairwise(widths))
    steps = header.history.steps if header.history else 1
    least += sum(
        max(h * w, steps * c) for h, w, c in (i.small for i in header.spaces.observation.images)
    )
    if max(least, header.spaces.action.size) > sum(map(torch.numel, weights.values())):
        raise RuntimeError("its header describes larger networks than it holds")
