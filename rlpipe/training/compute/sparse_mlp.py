"""A whole network's pass as one call into native/sparse_mlp.c."""

import ctypes
import time
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlpipe.training.compute.machine import cpu_traits
from rlpipe.training.compute.native import load, words
from rlpipe.training.compute.tape import call_on_tape

TILE, _PAD = 64, 16  # as in the C files
_BFLOAT16 = ("-mavx512f", "-mavx512bw", "-mavx512bf16")
_AMX = (*_BFLOAT16, "-mamx-tile", "-mamx-bf16")


def _raise_if_short(succeeded: int) -> None:
    if not succeeded:
        raise MemoryError("The sparse kernel has no room for a block of rows")


def build(*flags: str) -> Any:
    """The kernel as these flags of the compiler make it, or None."""
    if kernel := load("sparse_mlp.c", flags):
        pointer = ctypes.c_void_p
        kernel.forward.argtypes, kernel.backward.argtypes = [pointer] * 2, [pointer] * 4
        kernel.forward.restype = kernel.backward.restype = _raise_if_short
        kernel.adam.argtypes, kernel.adam.restype = [pointer, ctypes.c_double], None
    return kernel


@cache
def library() -> Any:
    """The kernel for this processor, or None without a C compiler."""
    usual = build()
    wider = usual and "avx512f" in cpu_traits() and build("-mavx512f")
    return better_of(usual, wider) if wider else usual


@cache
def bfloat16_library() -> Any:
    """The kernel whose products between hidden layers are rounded, or None."""
    if {"AuthenticAMD", "avx512_bf16"} <= cpu_traits():  # Intel's vectors gain nothing by rounding.
        return build(*_BFLOAT16)
    kernel = {"amx_bf16", "avx512_bf16"} <= cpu_traits() and build(*_AMX)
    return kernel if kernel and kernel.claim_matrix_units() else None


def better_of(usual: Any, wider: Any) -> Any:
    """The wider one if it gives the same bits and is faster here. So timing changes no result."""
    seconds: dict[Any, list[float]] = {usual: [], wider: []}
    for layer_norm, sizes in [(True, (23, 192, 64, 12)), *[(False, (23, 256, 256, 1))] * 5]:
        found = []
        random = torch.Generator().manual_seed(0)
        inputs = torch.randn(259, sizes[0], generator=random)
        shapes = [(2, rows, b) for a, b in pairwise(sizes) for rows in (a, 1)]
        parameters = [torch.randn(shape, generator=random) for shape in shapes]
        for kernel in seconds:
            one_pass = _Pass(kernel, inputs, parameters, layer_norm, threads=1)
            began = time.thread_time()
            output = one_pass.forward(for_backward=True)
            found.append([output, *one_pass.backward(output, for_inputs=True, for_weights=True)])
            seconds[kernel].append(time.thread_time() - began)
        if not all(map(torch.equal, *found)):
            return usual
    return min(seconds, key=lambda kernel: min(seconds[kernel][1:]))


def _addresses(tensors: Sequence[Tensor]) -> bytes:
    return words(*[tensor.data_ptr() for tensor in tensors])


@cache
def _layout(*shapes: torch.Size) -> tuple["ctypes.Array[ctypes.c_int64]", int]:
    """From the weights' shapes: the layers' sizes, and the floats that are saved for a row."""
    *hidden, outputs = [shape[2] for shape in shapes]
    members, inputs, _ = shapes[0]
    sizes = (ctypes.c_int64 * (len(hidden) + 2))(inputs, *hidden, outputs)
    return sizes, members * (sum(hidden) + _PAD * len(hidden))


class _Pass:
    """One forward pass, with the buffers that its backward pass needs."""

    def __init__(
        self,
        kernel: Any,
        inputs: Tensor,
        parameters: Sequence[Tensor],
        layer_norm: bool,
        threads: int,
    ) -> None:
        self._kernel, self._parameters = kernel, parameters
        self._inputs = inputs = inputs.contiguous()
        shapes = [weight.shape for weight in parameters[::2]]
        sizes, self._saved = _layout(*shapes)
        if inputs.shape[1:] != (sizes[0],) or inputs.dtype != torch.float32:
            raise ValueError(f"Expected float32 rows of {sizes[0]}: {inputs.dtype} {inputs.shape}")
        members, rows = shapes[0][0], inputs.shape[0]
        self._shape = (members, rows, sizes[-1])
        self._network = words(
            *(threads, members, rows, len(shapes), layer_norm),
            *(ctypes.addressof(sizes), inputs.data_ptr()),
        )

    def forward(self, for_backward: bool) -> Tensor:
        output = torch.empty(*self._shape)
        self._hidden = torch.empty(self._shape[1], self._saved) if for_backward else None
        self._network += words(0 if self._hidden is None else self._hidden.data_ptr())
        self._network += _addresses(self._parameters)
        call_on_tape(self._kernel.forward, self._network, output.data_ptr())
        return output

    def backward(self, gradient: Tensor, for_inputs: bool, for_weights: bool) -> list[Any]:
        gradient = gradient.contiguous()
        inputs = torch.empty(self._shape[0], *self._inputs.shape) if for_inputs else None
        allocate = torch.empty_like if len(self._inputs) else torch.zeros_like
        weights = [allocate(p) for p in self._parameters] if for_weights else []
        call_on_tape(
            self._kernel.backward,
            self._network,
            gradient.data_ptr(),
            _addresses(weights) if weights and len(self._inputs) else None,
            None if inputs is None else inputs.data_ptr(),
        )
        return [None if inputs is None else inputs[0], *weights]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, one_pass: _Pass, inputs: Tensor, *trained: Tensor) -> Tensor:
        ctx.one_pass = one_pass
        return one_pass.forward(for_backward=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, for_inputs, *for_weights = ctx.needs_input_grad
        return None, *ctx.one_pass.backward(gradient, for_inputs, bool(for_weights))


def sparse_mlp(
    inputs: Tensor,
    parameters: Sequence[Tensor],
    layer_norm: bool,
    threads: int = 1,
    bfloat16: bool = False,
) -> Tensor:
    kernel = bfloat16_library() if bfloat16 else library()
    one_pass = _Pass(kernel, inputs, parameters, layer_norm, threads)
    trained = parameters if parameters[0].requires_grad else ()
    if torch.is_grad_enabled() and (trained or inputs.requires_grad):
        output: Tensor = _Differentiable.apply(one_pass, inputs, *trained)  # type: ignore[no-untyped-call]
        return output
    return one_pass.forward(for_backward=False)
