"""A whole network's pass as one call into sparse_mlp.c, which is compiled when first needed."""

import ctypes
import logging
import os
import platform
import struct
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlpipe.store.artifact import digest_of
from rlpipe.store.disk import cache_folder, replacing
from rlpipe.training.compute.machine import cpu_traits
from rlpipe.training.compute.tape import call_on_tape

logger = logging.getLogger(__name__)

TILE, _BLOCK, _PAD = 64, 256, 16  # as in the C file


def _built() -> Path:
    source = Path(__file__).with_suffix(".c")
    flags = ["-O3", "-mavx2", "-mfma", "-mbmi", "-shared", "-fPIC"]
    command = [*os.environ.get("CC", "cc").split(), *flags]
    name = digest_of([command, platform.libc_ver(), source.read_text()])[:20]
    built = cache_folder() / "kernels" / f"{name}.so"
    if not built.exists():
        with replacing(built) as part:
            subprocess.run([*command, source, "-o", part, "-lm"], check=True, capture_output=True)
    return built


@cache
def library() -> ctypes.CDLL | None:
    """The compiled kernel, or None where the processor or a C compiler is lacking."""
    if not {"avx2", "fma", "bmi1"} <= cpu_traits():
        return None
    try:
        loaded = ctypes.CDLL(str(_built()))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.debug("Going on without the sparse kernel: %s", error)
        return None
    pointer = ctypes.c_void_p
    loaded.forward.argtypes = [pointer, pointer]
    loaded.backward.argtypes = [pointer, pointer, pointer, pointer]
    return loaded


def _words(*numbers: int) -> bytes:
    """As C reads an array or a structure of 64-bit numbers and addresses."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def _addresses(tensors: Sequence[Tensor]) -> bytes:
    return _words(*[tensor.data_ptr() for tensor in tensors])


@cache
def _layout(*shapes: torch.Size) -> tuple["ctypes.Array[ctypes.c_int64]", int, int]:
    """From the weights' shapes: the layers' sizes, the floats saved for a row, and the scratch."""
    *hidden, outputs = [shape[2] for shape in shapes]
    members, inputs, _ = shapes[0]
    return (
        (ctypes.c_int64 * (len(hidden) + 2))(inputs, *hidden, outputs),
        members * (sum(hidden) + _PAD * len(hidden)),
        2 * _BLOCK * (max(hidden) + _PAD) + (1 + 2 * outputs) * hidden[-1],
    )


class _Pass:
    """One forward pass, with the buffers that its backward pass needs."""

    def __init__(self, inputs: Tensor, parameters: Sequence[Tensor], layer_norm: bool) -> None:
        self._kernel: Any = library()
        self._inputs = inputs = inputs.contiguous()
        self._parameters = parameters
        shapes = [weight.shape for weight in parameters[::2]]
        sizes, saved, scratch = _layout(*shapes)
        if inputs.shape[1:] != (sizes[0],) or inputs.dtype != torch.float32:
            raise ValueError(f"Expected float32 rows of {sizes[0]}: {inputs.dtype} {inputs.shape}")
        members, rows = shapes[0][0], inputs.shape[0]
        self._shape = (members, rows, sizes[-1])
        self._buffer = torch.empty(rows * saved + scratch)
        start = self._buffer.data_ptr()
        self._network = _words(
            *(members, rows, len(shapes), layer_norm, ctypes.addressof(sizes), inputs.data_ptr()),
            *(start, start + 4 * rows * saved),
        ) + _addresses(parameters)

    def forward(self) -> Tensor:
        output = torch.empty(*self._shape)
        call_on_tape(self._kernel.forward, self._network, output.data_ptr())
        return output

    def backward(
        self, gradient: Tensor, for_inputs: bool, for_weights: bool
    ) -> list[Tensor | None]:
        gradient = gradient.contiguous()
        inputs = torch.empty_like(self._inputs) if for_inputs else None
        weights = [torch.empty_like(p) for p in self._parameters] if for_weights else []
        call_on_tape(
            self._kernel.backward,
            self._network,
            gradient.data_ptr(),
            _addresses(weights) if weights else None,
            None if inputs is None else inputs.data_ptr(),
        )
        return [inputs, *weights]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one_pass: _Pass, inputs: Tensor, *trained: Tensor) -> Tensor:
        ctx.one_pass = one_pass
        return one_pass.forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, for_inputs, *for_weights = ctx.needs_input_grad
        return None, *ctx.one_pass.backward(gradient, for_inputs, bool(for_weights))


def sparse_mlp(inputs: Tensor, parameters: Sequence[Tensor], layer_norm: bool) -> Tensor:
    one_pass = _Pass(inputs, parameters, layer_norm)
    trained = parameters if parameters[0].requires_grad else ()
    if torch.is_grad_enabled() and (trained or inputs.requires_grad):
        output: Tensor = _Differentiable.apply(one_pass, inputs, *trained)  # type: ignore[no-untyped-call]
        return output
    return one_pass.forward()
