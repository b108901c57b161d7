"""The ways to compute a network. Its first and last layers stay in float32 in all of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlpipe.policy.layers import Kernel, StackedMLP, dense_mlp
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.compute.sparse_mlp import sparse_mlp


def _bfloat16(bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.baddbmm(bias.bfloat16(), inputs.bfloat16(), weight.bfloat16())


def _onednn_products(left: Tensor, right: Tensor) -> Tensor:
    linear = torch.ops.mkldnn._linear_pointwise
    pairs = zip(left, right, strict=True)
    return torch.stack([linear(a, b.t(), None, "none", [], "") for a, b in pairs])


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _onednn_products(inputs, weight).add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_bias, for_inputs, for_weight = ctx.needs_input_grad
        return (
            gradient.sum(1, keepdim=True) if for_bias else None,
            _onednn_products(gradient, weight.mT) if for_inputs else None,
            _onednn_products(inputs.mT, gradient) if for_weight else None,
        )


def use_kernels(networks: nn.Module, plan: ResolvedRuntime | None) -> None:
    """With no plan, the plain float32 products."""
    kernel: Kernel = dense_mlp
    if plan and plan.kernel == "sparse":
        kernel = partial(sparse_mlp, threads=plan.threads, bfloat16=plan.precision == "bfloat16")
    elif plan and plan.precision == "bfloat16":
        kernel = partial(dense_mlp, between_hidden=_bfloat16)
    elif plan and plan.kernel == "onednn":
        kernel = partial(dense_mlp, between_hidden=_OneDNN.apply)
    for module in networks.modules():
        if isinstance(module, StackedMLP):
            module.kernel = kernel
