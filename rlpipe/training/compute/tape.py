"""The operations of a forward and backward pass, recorded once and then run on the same memory.

This is to a CPU what a CUDA graph is to a GPU. With small networks, Python, autograd, views and
allocation take longer than the arithmetic, and a tape holds only the arithmetic. So the results
are the same to the last bit, but only tensors' contents may change between runs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rlpipe.training.compute.elementwise import translated
from rlpipe.training.compute.program import Program

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty.memory_format, _aten.empty_like.default, _aten.new_empty.default}
_recording: ContextVar["Tape | None"] = ContextVar("recording", default=None)


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.playable = True
        """False once `item`, `float` or `bool` has read a value, or a shape has depended on one."""
        self.program = Program()
        self._memory: list[Any] = []
        """Keeps every tensor alive, since calls outside torch hold only addresses."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recording.set(self)
        try:
            with self:
                yield
        finally:
            _recording.reset(token)

    def play(self) -> None:
        """The tensors that the recorded work made take their new values."""
        with torch.inference_mode():
            self.program.run()

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        # Aliases, since autograd copies a gradient that anything else refers to.
        args, kwargs, made = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
        self._memory.append((args, made))
        given, outputs = _tensors((args, kwargs)), _tensors(made)
        if not outputs or _shape_depends_on_values(op, given):
            self.playable = False
        elif op in _ALLOCATIONS or torch.Tag.inplace_view in op.tags:
            pass
        elif op._schema.is_mutable:
            self.program.append(partial(op, *args, **kwargs))
        elif _storage(outputs[0]) not in map(_storage, given):  # else a view, which stays true
            if program := translated(op, args, kwargs, given, outputs[0]):
                self.program.extend(program)
            else:
                self.program.append(partial(_copying, op, outputs, args, kwargs))
        return result


def call_on_tape(function: Callable[..., object], *args: Any) -> None:
    """For work that torch does not see, which is given the addresses of its tensors."""
    function(*args)
    if tape := _recording.get():
        tape.program.append(partial(function, *args))


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, Tensor):  # walking a tree takes longer than a small operation
        return [nested]
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _shape_depends_on_values(op: OpOverload, given: list[Tensor]) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype == torch.bool for index in given[1:])
    return torch.Tag.dynamic_output_shape in op.tags


def _copying(op: OpOverload, outputs: list[Tensor], args: Any, kwargs: Any) -> None:
    made = op(*args, **kwargs)
    for output, value in zip(outputs, _tensors(made), strict=True):
        output.copy_(value)
