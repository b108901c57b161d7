"""A policy that is ready for service, with all that the service knows about it."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import Tags
from rlpipe.formulas.columns import named
from rlpipe.formulas.expression import columns_read
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.policy.network_controller import Graph
from rlpipe.policy.signature import Signature
from rlpipe.serving.guards.watch import Guards
from rlpipe.spaces.action import Action

MASK = "action_mask"


@dataclass(frozen=True)
class Watched:
    """A plant under its own controller, which a probe needs no policy for."""

    signature: Signature
    period: float | None
    guards: Guards
    action: Action
    """Under the pipeline file's limits."""

    def __str__(self) -> str:
        return "the probe"

    @property
    def tags(self) -> Tags:
        return self.guards.tags


@dataclass(frozen=True)
class Served(Watched):
    model: ExportedPolicy
    version: int | None
    """None for a candidate."""
    weights: str
    masks: list[str]

    def without_policy(self) -> Watched:
        return Watched(self.signature, self.period, self.guards, self.action)

    def __str__(self) -> str:
        return f"version {self.version}" if self.version else f"candidate {self.weights[:12]}"

    @cached_property
    def graph(self) -> Graph:
        """The model, for a unit that must not keep it in memory once it has been replaced."""
        return cast(Graph, weakref.proxy(self.model))


def mask_names(model: ExportedPolicy) -> list[str]:
    """The readings that say which choices are allowed, where they come beside the observation."""
    sizes = [each.shape[1] for each in model.session.get_inputs() if each.name == MASK]
    return [f"{MASK}[{choice}]" for choice in range(sum(sizes))]


def tags_of(signature: Signature, masks: list[str], settings: ControlPipeline) -> Tags:
    """Besides the policy's own, the OPC UA server's nodes and the columns that ingest reads."""
    readings, actions = signature.readings, signature.actions
    data, opcua = settings.data, settings.service.opcua
    further = [*masks, *(opcua.nodes if opcua else ())]
    further += [*columns_read(data), *(data.columns.reward or [])] if data else []
    known = [*readings, *actions]
    for name in further:
        if not named(name, known):
            known.append(name)
    return Tags(tuple(readings), tuple(actions), tuple(known[len(readings) + len(actions) :]))
