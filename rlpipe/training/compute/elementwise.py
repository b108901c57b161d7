"""torch's operations in forms that cost less to call.

On a batch's few numbers, a call into torch takes ten times as long as its arithmetic. What has one
right result becomes instructions for C. Sums of many numbers, `exp` and the like stay with torch,
so that every bit stays as it was.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rlpipe.training.compute.program import (
    CONVERSIONS,
    Code,
    Operand,
    Program,
    UntranslatableError,
    interpreter,
)

_MEAN, _SUM = 1, 2  # a loss's `reduction`


def _add(p: Program, out: Tensor, a: Operand, b: Operand, alpha: float = 1) -> None:
    if abs(alpha) not in (1, 2, 4):  # else it matters whether torch rounds the product
        raise UntranslatableError
    p.add(Code.ADD, a, b if alpha == 1 else p.add(Code.MUL, b, alpha), out=out)


def _power(p: Program, out: Tensor, a: Tensor, exponent: float) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2):
        raise UntranslatableError
    p.add(Code.MUL, a, a if exponent == 2 else 1, out=out)


def _clamp(
    p: Program, out: Tensor, a: Tensor, low: Operand | None = None, high: Operand | None = None
) -> None:
    raised = a if low is None else p.add(Code.MAX, a, low)
    p.add(Code.MIN, raised, torch.inf if high is None else high, out=out)


def _hardtanh_backward(
    p: Program, out: Tensor, gradient: Tensor, a: Tensor, low: float, high: float
) -> None:
    inside = p.add(Code.MUL, p.add(Code.LESS, low, a), p.add(Code.LESS, a, high))
    p.add(Code.WHERE, inside, gradient, 0, out=out)


def _mse_backward(
    p: Program, out: Tensor, gradient: Tensor, a: Tensor, target: Tensor, reduction: int
) -> None:
    error = p.add(Code.ADD, a, p.add(Code.MUL, target, -1))
    factor = 2 / a.numel() if reduction == _MEAN else 2
    p.add(Code.MUL, p.add(Code.MUL, error, factor), gradient, out=out)


def _mse(p: Program, out: Tensor, a: Tensor, target: Tensor, reduction: int = _MEAN) -> None:
    if reduction not in (_MEAN, _SUM) or not a.is_contiguous():  # the layout orders the sum
        raise UntranslatableError
    error = p.add(Code.ADD, a, p.add(Code.MUL, target, -1))
    (_mean if reduction == _MEAN else _sum)(p, out, p.add(Code.MUL, error, error))


def _fold(
    code: Code, p: Program, out: Tensor, a: Tensor, dims: list[int], keepdim: bool = False
) -> None:
    if len(dims) != 1 or not 0 < a.size(dims[0]) <= 16:
        raise UntranslatableError
    parts = torch.split(a, 1, dims[0]) if keepdim else a.unbind(dims[0])
    p.add(Code.COPY, reduce(partial(p.add, code), parts), out=out)


def _sum(
    p: Program, out: Tensor, a: Tensor, dims: list[int] | None = None, keepdim: bool = False
) -> None:
    if dims and len(dims) == 1 and a.size(dims[0]) <= 2:  # with more terms, their order matters
        _fold(Code.ADD, p, out, a, dims, keepdim)
    else:
        p.append(partial(torch.sum, a, dims, keepdim, out=out))


def _mean(p: Program, out: Tensor, a: Tensor, *where: Any) -> None:
    _sum(p, out, a, *where)
    p.add(Code.DIV, out, a.numel() // out.numel(), out=out)


def _randn_like(p: Program, out: Tensor, _: Tensor, generator: Any = None, **__: Any) -> None:
    p.append(partial(out.normal_, generator=generator))


def _cat(p: Program, out: Tensor, parts: list[Tensor], dim: int = 0) -> None:
    places = torch.split(out, [part.size(dim) for part in parts], dim)
    for part, place in zip(parts, places, strict=True):
        p.add(Code.COPY, part, out=place)


def _repeat(p: Program, out: Tensor, a: Tensor, repeats: list[int]) -> None:
    if len(repeats) != a.dim() or {*repeats[1:]} - {1}:
        raise UntranslatableError
    p.add(Code.COPY, a, out=out.view(repeats[0], *a.shape))


def _slice_backward(
    p: Program, out: Tensor, gradient: Tensor, shape: list[int], *where: int
) -> None:
    p.add(Code.COPY, 0, out=out)
    p.add(Code.COPY, gradient, out=torch.ops.aten.slice(out, *where))


def _constant(p: Program, out: Tensor, *_: Any, **__: Any) -> None:
    p.add(Code.COPY, out.clone(), out=out)


def _plain(code: Code) -> Callable[..., Tensor]:
    return lambda p, out, *operands: p.add(code, *operands, out=out)


def _direct(function: Callable[..., object], name: str = "out") -> Callable[..., None]:
    """torch's own functions take less time to call than `torch.ops`."""
    return lambda p, out, *args, **more: p.append(partial(function, *args, **more, **{name: out}))


_RULES: dict[str, Callable[..., object]] = {
    "add": _add,
    "sub": lambda p, out, a, b, alpha=1: _add(p, out, a, b, -alpha),
    "rsub": lambda p, out, a, b, alpha=1: _add(p, out, b, a, -alpha),
    "mul": _plain(Code.MUL),
    "div": _plain(Code.DIV),
    "neg": lambda p, out, a: p.add(Code.MUL, a, -1, out=out),
    "pow": _power,
    "minimum": _plain(Code.MIN),
    "maximum": _plain(Code.MAX),
    "lt": _plain(Code.LESS),
    "gt": lambda p, out, a, b: p.add(Code.LESS, b, a, out=out),
    "eq": _plain(Code.EQUAL),
    "where": _plain(Code.WHERE),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda p, out, a, high: _clamp(p, out, a, None, high),
    "hardtanh": lambda p, out, a, low=-1, high=1: _clamp(p, out, a, low, high),
    "hardtanh_backward": _hardtanh_backward,
    "mse_loss_backward": _mse_backward,
    "mse_loss": _mse,
    "amin": partial(_fold, Code.MIN),
    "amax": partial(_fold, Code.MAX),
    "sum": _sum,
    "mean": _mean,
    "exp": _direct(torch.exp),
    "tanh": _direct(torch.tanh),
    "addcmul": _direct(torch.addcmul),
    "softplus": _direct(torch.nn.functional.softplus),
    "tanh_backward": _direct(torch.ops.aten.tanh_backward.grad_input, "grad_input"),
    "softplus_backward": _direct(torch.ops.aten.softplus_backward.grad_input, "grad_input"),
    "randn_like": _randn_like,
    "clone": lambda p, out, a, memory_format=None: p.add(Code.COPY, a, out=out),
    "cat": _cat,
    "stack": lambda p, out, parts, dim=0: _cat(p, out, [x.unsqueeze(dim) for x in parts], dim),
    "repeat": _repeat,
    "slice_backward": _slice_backward,
    **dict.fromkeys(
        ("scalar_tensor", "ones_like", "zeros_like", "zeros", "new_zeros", "new_full"), _constant
    ),
}


def translated(
    op: OpOverload, args: Any, kwargs: Any, given: list[Tensor], out: Tensor
) -> Program | None:
    """A program that writes the result of this call into `out`, which holds that result now."""
    rule = _RULES.get(op.overloadpacket.__name__) if op.namespace == "aten" else None
    types = {each.dtype for each in given}
    in_float32 = out.dtype == torch.float32 or (out.dtype == torch.bool and torch.float32 in types)
    counts = rule is _sum and (types, out.dtype) == ({torch.bool}, torch.int64)
    known = types <= {torch.float32, *CONVERSIONS} and all(
        x.is_cpu and x.numel() for x in [*given, out]
    )
    if not (rule and (in_float32 or counts) and known and interpreter()):
        return None
    program = Program()
    try:
        rule(program, out, *args, **kwargs)
    except (UntranslatableError, TypeError, IndexError):  # arguments that the rule does not take
        return None
    return program
