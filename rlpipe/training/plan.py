"""The `runtime` section with each `auto` resolved, from the machine and the budget."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from pydantic import BaseModel

from rlpipe.config.network import NetworkSettings
from rlpipe.config.runtime import RuntimeSettings
from rlpipe.errors import InputError
from rlpipe.training.machine import available_cores, cpu_traits, keep_freed_memory

_WIDE = 128
"""From this width on, matrix products take more of an update than bookkeeping does."""
_WORK_FOR_A_THREAD = 256 * 256 * 128
"""Multiplications in a layer, below which one more thread costs more than it gives."""
_MOST_THREADS = 8
_ROWS_THAT_REPAY_COMPILING = 256 * 100_000


class Plan(BaseModel):
    device: str
    threads: int
    precision: Literal["float32", "bfloat16"]
    kernel: Literal["blas", "onednn"]
    compile: bool

    @contextmanager
    def applied(self, seed: int) -> Iterator[None]:
        """Train inside this. The caller's threads and random state come back afterwards."""
        device, threads = torch.device(self.device), torch.get_num_threads()
        keep_freed_memory()
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            torch.set_num_threads(self.threads)
            try:
                yield
            finally:
                torch.set_num_threads(threads)


def make_plan(
    runtime: RuntimeSettings,
    network: NetworkSettings,
    *,
    rows: int,
    updates: int,
    recorded: Plan | None = None,
) -> Plan:
    """`rows` pass through a critic in each update. A `recorded` plan settles what is `auto`."""
    device = _device(runtime.device, recorded)
    on_cpu, wide, traits = device == "cpu", min(network.hidden) >= _WIDE, cpu_traits()
    if recorded is not None and recorded.device == device:
        automatic = recorded
    else:
        has_bf16 = on_cpu and bool({"avx512_bf16", "amx_bf16"} & traits)
        # MKL leaves AVX-512 unused on AMD's processors, and oneDNN does not.
        mkl_is_slow = on_cpu and {"AuthenticAMD", "avx512f"} <= traits
        automatic = Plan(
            device=device,
            threads=_threads(rows * max(network.hidden) ** 2) if on_cpu else 1,
            precision="bfloat16" if wide and has_bf16 else "float32",
            kernel="onednn" if wide and mkl_is_slow else "blas",
            compile=rows * updates >= _ROWS_THAT_REPAY_COMPILING,
        )
    chosen = runtime.as_json("device", "checkpoint_seconds")
    plan = automatic.model_copy(update={k: v for k, v in chosen.items() if v != "auto"})
    if plan.kernel == "onednn" and not (on_cpu and torch.backends.mkldnn.is_available()):  # type: ignore[no-untyped-call]
        raise InputError("runtime.kernel: oneDNN is not available here. Use `auto` or `blas`.")
    return plan


def _device(wanted: str, recorded: Plan | None) -> str:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "auto":
        return "cuda" if gpus and not (recorded and recorded.device == "cpu") else "cpu"
    if wanted != "cpu" and (torch.device(wanted).index or 0) >= gpus:
        raise InputError(
            f"runtime.device: {wanted} is not available, since torch sees {gpus} GPUs. "
            "Use `auto` or `cpu`."
        )
    return wanted


def _threads(work: int) -> int:
    limit = os.environ.get("OMP_NUM_THREADS", "")
    cores = min(available_cores(), int(limit) if limit.isdigit() else _MOST_THREADS)
    return max(1, min(cores, work // _WORK_FOR_A_THREAD))
