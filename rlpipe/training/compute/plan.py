"""The `runtime` section with each `auto` resolved, from the machine and the budget."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from rlpipe.allocator import keep_freed_memory
from rlpipe.config.control import NetworkSettings
from rlpipe.config.pipeline import RuntimeSettings
from rlpipe.errors import InputError
from rlpipe.policy.bodies import Kernel, StackedMLP, dense_mlp
from rlpipe.training.compute import sparse_mlp
from rlpipe.training.compute.machine import available_cores
from rlpipe.training.compute.native import has_avx2

logger = logging.getLogger(__name__)

_WORK_FOR_A_THREAD = 256 * 256 * 128
"""Multiplications in a layer, below which one more thread costs more than it gives."""
_WORK_FOR_TWO_SPARSE_THREADS = 256 * 64 * 64
"""The sparse kernel's threads stay awake, so a second one gains on far less."""
_MOST_THREADS = 8
_ROWS_THAT_REPAY_COMPILING = 256 * 100_000


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ResolvedRuntime(BaseModel):
    device: str
    threads: int
    precision: Literal["float32", "bfloat16"]
    kernel: Literal["blas", "sparse"]
    compile: bool

    def applied(self, seed: int) -> "TorchContext":
        return TorchContext(self, seed)


class TorchContext:
    """A stage's threads and random stream. Outside it, the caller's hold. It may be nested."""

    def __init__(self, runtime: ResolvedRuntime, seed: int) -> None:
        self.runtime, self._seed = runtime, seed
        self._gpus = [torch.device(runtime.device)] if runtime.device.startswith("cuda") else []
        self._left_at: dict[str, Any] | None = None
        self._stack, self._depth = ExitStack(), 0

    def __enter__(self) -> Self:
        self._depth += 1
        if self._depth == 1:
            keep_freed_memory()
            self._stack.enter_context(torch.random.fork_rng(devices=self._gpus))
            # The sparse kernel has threads of its own, and torch's would change the order of sums.
            own = self.runtime.kernel == "sparse"
            self._stack.enter_context(threads(1 if own else self.runtime.threads))
            torch.manual_seed(self._seed)
            if self._left_at:
                self.load_state_dict(self._left_at)
        return self

    def __exit__(self, *_: object) -> None:
        if self._depth == 1:
            self._left_at = self.state_dict()
            self._stack.close()
        self._depth -= 1

    def state_dict(self) -> dict[str, Any]:
        with self:
            on_gpu = torch.cuda.get_rng_state(self._gpus[0]) if self._gpus else None
            return {"random": torch.get_rng_state(), "cuda_random": on_gpu}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self:
            torch.set_rng_state(state["random"])
            if self._gpus and state["cuda_random"] is not None:
                torch.cuda.set_rng_state(state["cuda_random"], self._gpus[0])


def make_plan(
    runtime: RuntimeSettings,
    network: NetworkSettings,
    *,
    rows: int,
    updates: int,
    may_round: bool = False,
    recorded: ResolvedRuntime | None = None,
) -> ResolvedRuntime:
    """`rows` pass through a critic in each update. A `recorded` plan settles what is `auto`.

    `may_round` says that this kind of learner has been seen to learn as well in bfloat16.
    """
    device = _device(runtime.device, recorded)
    if network.factory:  # our kernels compute our own layers only
        runtime = runtime.model_copy(update={"kernel": "blas", "precision": "float32"})
    chosen = _by_hand(runtime, "threads", "precision", "kernel", "compile")
    if recorded and recorded.device == device:
        plan = recorded.model_copy(update=chosen)
        if _obstacle(plan, network) is None:
            return plan
    on_cpu, work = device == "cpu", rows * max(network.hidden) ** 2
    plan = ResolvedRuntime(
        device=device,
        threads=_threads(runtime, work) if on_cpu else 1,
        precision="float32",
        kernel="blas",
        compile=False,
    ).model_copy(update=chosen)
    # The kernel's portable form has not been timed on any processor, so it is only taken by hand.
    if "kernel" not in chosen and has_avx2():
        faster = {"kernel": "sparse", "threads": _threads(runtime, work, sparse=True)}
        sparse = plan.model_copy(update=faster | chosen)
        if _obstacle(sparse, network) is None:
            rounded = sparse.model_copy(update={"precision": "bfloat16"})
            rounds = may_round and "precision" not in chosen and not _obstacle(rounded, network)
            return rounded if rounds else sparse
    if "compile" not in chosen and on_cpu and (plan.kernel, plan.precision) == ("blas", "float32"):
        plan.compile = rows * updates >= _ROWS_THAT_REPAY_COMPILING
    if obstacle := _obstacle(plan, network):
        raise InputError(f"runtime.kernel: `{plan.kernel}` {obstacle}. Use `auto` or `blas`.")
    return plan


def plan_for_a_model(runtime: RuntimeSettings, recorded: ResolvedRuntime | None) -> ResolvedRuntime:
    """For a large network that is not ours, to which `kernel` and `compile` do not apply."""
    device = _device(runtime.device, recorded)
    on_cpu = device == "cpu"
    has_bf16 = not on_cpu and torch.cuda.is_bf16_supported(False)
    plan = ResolvedRuntime(
        device=device,
        threads=_threads(runtime, runtime.learners * _MOST_THREADS * _WORK_FOR_A_THREAD)
        if on_cpu
        else 1,
        precision="bfloat16" if has_bf16 else "float32",
        kernel="blas",
        compile=False,
    )
    chosen = _by_hand(runtime, "threads", "precision")
    return (recorded if recorded and recorded.device == device else plan).model_copy(update=chosen)


def _by_hand(runtime: RuntimeSettings, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(runtime, name)) != "auto"}


def _obstacle(plan: ResolvedRuntime, network: NetworkSettings) -> str | None:
    if plan.kernel == "blas":
        return None
    if plan.device != "cpu":
        return "runs on a CPU only"
    if plan.compile:
        return "is compiled already, so `compile` does not apply"
    if any(width % sparse_mlp.TILE for width in network.hidden):
        return f"needs hidden widths that are multiples of {sparse_mlp.TILE}"
    if plan.precision == "bfloat16" and not sparse_mlp.bfloat16_library():
        return "has bfloat16 only with Intel's AMX or AMD's AVX-512, and with GCC 11 or Clang 12"
    return None if sparse_mlp.library() else "needs a C compiler"


def _device(wanted: str, recorded: ResolvedRuntime | None) -> str:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        if not gpus or (recorded and recorded.device == "cpu"):
            return "cpu"
        if fault := _fault_of("cuda"):
            logger.warning("The GPU does not work, so the CPU is used: %s", fault)
        return "cpu" if fault else "cuda"
    if wanted != "cpu" and (torch.device(wanted).index or 0) >= gpus:
        raise InputError(
            f"runtime.device: {wanted} is not available, since torch sees {gpus} GPUs. "
            "Use `auto` or `cpu`."
        )
    if wanted != "cpu" and (fault := _fault_of(wanted)):
        raise InputError(f"runtime.device: {wanted} does not work: {fault}. Use `auto` or `cpu`.")
    return wanted


def _fault_of(gpu: str) -> str | None:
    """torch lists a GPU for which it has no kernels, and only warns."""
    try:
        (torch.ones(2, 2, device=gpu) @ torch.ones(2, device=gpu)).cpu()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0]
    return None


def _threads(runtime: RuntimeSettings, work: int, sparse: bool = False) -> int:
    neighbours = runtime.learners if runtime.torchrun_rank is None else 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    cores = min(available_cores() // neighbours, int(limit) if limit.isdigit() else _MOST_THREADS)
    share = work // runtime.learners
    least = 2 if sparse and share >= _WORK_FOR_TWO_SPARSE_THREADS else 1
    return max(1, min(cores, max(least, share // _WORK_FOR_A_THREAD)))


def _bfloat16(bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.baddbmm(bias.bfloat16(), inputs.bfloat16(), weight.bfloat16())


def use_kernels(networks: nn.Module, plan: ResolvedRuntime | None) -> None:
    """With no plan, the plain float32 products. The first and last layers always have those."""
    kernel: Kernel = dense_mlp
    if plan and plan.kernel == "sparse":
        rounds = plan.precision == "bfloat16"
        kernel = partial(sparse_mlp.sparse_mlp, threads=plan.threads, bfloat16=rounds)
    elif plan and plan.precision == "bfloat16":
        kernel = partial(dense_mlp, between_hidden=_bfloat16)
    for module in networks.modules():
        if isinstance(module, StackedMLP):
            module.kernel = kernel
