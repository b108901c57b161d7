"""The ways to compute a network. Its first and last layers stay in float32 in all of them."""

from functools import partial

import torch
from torch import Tensor, nn

from rlpipe.policy.layers import Kernel, StackedMLP, dense_mlp
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.compute.sparse_mlp import sparse_mlp


def _bfloat16(bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.baddbmm(bias.bfloat16(), inputs.bfloat16(), weight.bfloat16())


def use_kernels(networks: nn.Module, plan: ResolvedRuntime | None) -> None:
    """With no plan, the plain float32 products."""
    kernel: Kernel = dense_mlp
    if plan and plan.kernel == "sparse":
        kernel = partial(sparse_mlp, threads=plan.threads, bfloat16=plan.precision == "bfloat16")
    elif plan and plan.precision == "bfloat16":
        kernel = partial(dense_mlp, between_hidden=_bfloat16)
    for module in networks.modules():
        if isinstance(module, StackedMLP):
            module.kernel = kernel
