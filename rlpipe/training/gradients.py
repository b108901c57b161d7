"""The ways from a batch to the parameters' gradients. All run the loss's one `forward`."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.compute.tape import Tape
from rlpipe.training.loss import Objective

logger = logging.getLogger(__name__)

Values = tuple[tuple[str, ...], Tensor]
"""The names of a loss's terms, and their values."""


class Gradients:
    """Runs the loss's Python in every update."""

    def __init__(self, loss: Objective) -> None:
        self._loss = loss

    def __call__(self, batch: Any, with_actor: bool) -> Values:
        total, values = self._evaluate(batch, with_actor)
        total.backward()  # type: ignore[no-untyped-call]
        return values

    def _evaluate(self, batch: Any, with_actor: bool) -> tuple[Tensor, Values]:
        terms = self._loss(batch, with_actor)
        losses = [term for name, term in terms.items() if name.startswith("loss_")]
        values = torch.stack([term.detach() for term in terms.values()])
        return sum(losses[1:], losses[0]), (tuple(terms), values)


class CompiledGradients(Gradients):
    """Where compiling fails, it clears `plan.compile` and goes on."""

    def __init__(self, loss: Objective, plan: ResolvedRuntime) -> None:
        super().__init__(loss)
        self._plan = plan
        mode = "default" if plan.device == "cpu" else "reduce-overhead"  # CUDA graphs
        self._compiled = torch.compile(self._evaluate, dynamic=False, mode=mode)

    def __call__(self, batch: Any, with_actor: bool) -> Values:
        if self._plan.compile:
            try:
                torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
                total, (names, values) = self._compiled(batch, with_actor)
                total.backward()  # type: ignore[no-untyped-call]
                return names, values.clone()
            except torch._dynamo.exc.TorchDynamoException as error:
                logger.debug("Going on without torch.compile: %s", error)
                self._plan.compile = False
                self._loss.zero_grad()
        return super().__call__(batch, with_actor)


class _Recording(NamedTuple):
    tape: Tape
    batch: Any
    values: Values
    gradients: list[tuple[Tensor, Tensor]]


class TapedGradients(Gradients):
    """Records the first update with the actor and the first without, and plays those again."""

    def __init__(self, loss: Objective) -> None:
        super().__init__(loss)
        self._recordings: dict[bool, _Recording] = {}

    def __call__(self, batch: Any, with_actor: bool) -> Values:
        if with_actor not in self._recordings:
            recording = self._recordings[with_actor] = self._record(batch, with_actor)
        else:
            recording = self._recordings[with_actor]
            if not recording.tape.playable:
                return super().__call__(batch, with_actor)
            torch._foreach_copy_(recording.batch, batch)
            recording.tape.play()
            for parameter, gradient in recording.gradients:
                parameter.grad = gradient
        names, values = recording.values
        return names, values.clone()

    def _record(self, batch: Any, with_actor: bool) -> _Recording:
        tape, own = Tape(), batch._make(map(torch.clone, batch))
        with tape.recording():
            values = super().__call__(own, with_actor)
        gradients: Any = [(p, p.grad) for p in self._loss.parameters() if p.grad is not None]
        return _Recording(tape, own, values, gradients)


def gradients_for(loss: Objective, plan: ResolvedRuntime) -> Gradients:
    plan.compile &= loss.traceable
    if plan.compile:
        return CompiledGradients(loss, plan)
    return TapedGradients(loss) if plan.kernel == "sparse" and loss.traceable else Gradients(loss)
