"""A list of calls, in which neighbouring operations on entries are one call into C."""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpipe.training.compute.native import load, words

Code = IntEnum(
    "Code", "COPY ADD MUL DIV MIN MAX LESS EQUAL WHERE FROM_BOOL FROM_LONG TO_BOOL TO_LONG", start=0
)
_DIMENSIONS = 3
CONVERSIONS = {torch.bool: Code.FROM_BOOL, torch.int64: Code.FROM_LONG}
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")
Operand = Tensor | float


class UntranslatableError(Exception):
    pass


@cache
def interpreter() -> Any:
    if library := load("elementwise.c"):
        library.run.argtypes, library.run.restype = [ctypes.c_char_p, ctypes.c_int64], None
    return library and library.run


class Program:
    def __init__(self) -> None:
        self.steps: list[bytes | Callable[[], object]] = []
        """Instructions for native/elementwise.c, or calls."""
        self._tensors: list[Tensor] = []
        """Those whose addresses the instructions hold."""

    def run(self) -> None:
        interpret = interpreter()
        for step in self.steps:
            if isinstance(step, bytes):
                interpret(step, len(step))
            else:
                step()

    def append(self, step: bytes | Callable[[], object]) -> None:
        if isinstance(step, bytes) and self.steps and isinstance(self.steps[-1], bytes):
            self.steps[-1] += step
        else:
            self.steps.append(step)

    def extend(self, other: "Program") -> None:
        for step in other.steps:
            self.append(step)
        self._tensors += other._tensors

    def add(self, code: Code, *operands: Operand, out: Tensor | None = None) -> Tensor:
        """Without `out`, the result goes to a new tensor."""
        if out is not None and out.dtype != torch.float32:
            conversion = Code.TO_BOOL if out.dtype == torch.bool else Code.TO_LONG
            return self._write(conversion, out, self.add(code, *operands))
        floats = [self._as_floats(operand) for operand in operands]
        if out is None:
            out = _ZERO.new_empty(np.broadcast_shapes(*[each.shape for each in floats]))
        return self._write(code, out, *floats)

    def _as_floats(self, operand: Operand) -> Tensor:
        if not isinstance(operand, Tensor):
            return _ZERO.new_tensor(float(operand))
        if operand.dtype == torch.float32:
            return operand
        return self._write(CONVERSIONS[operand.dtype], _ZERO.new_empty(operand.shape), operand)

    def _write(self, code: Code, out: Tensor, *operands: Tensor) -> Tensor:
        unused = [_ZERO] * (3 - len(operands))
        tensors = [out, *(each.expand(out.shape) for each in [*operands, *unused])]
        shape, strides = zip(*_loops(tensors), strict=True)
        instruction = words(code, *shape)
        for tensor, own in zip(tensors, zip(*strides, strict=True), strict=True):
            instruction += words(tensor.data_ptr(), *own)
        self.append(instruction)
        self._tensors += tensors
        return out


def _loops(tensors: Sequence[Tensor]) -> list[tuple[int, list[int]]]:
    """Each nested loop's length and its stride in each tensor, with as few loops as will do."""
    loops: list[tuple[int, list[int]]] = []
    for dim, size in enumerate(tensors[0].shape):
        strides = [tensor.stride(dim) * tensor.itemsize for tensor in tensors]
        if loops and loops[-1][1] == [size * stride for stride in strides]:
            loops[-1] = (loops[-1][0] * size, strides)
        elif size != 1:
            loops.append((size, strides))
    if len(loops) > _DIMENSIONS:
        raise UntranslatableError
    if loops and loops[-1][0] < 8:  # too short for a vector, so the longest goes innermost
        loops.sort(key=lambda loop: loop[0])
    return [(1, [0] * len(tensors))] * (_DIMENSIONS - len(loops)) + loops
