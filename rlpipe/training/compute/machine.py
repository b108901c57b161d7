"""What this machine really offers, with a container's limits taken into account."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from rlpipe.spaces.specs import Floats

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    files = (CGROUPS / controllers / level / name for name in names)
                    with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                        yield [int(word) for file in files for word in file.read_text().split()]


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return max(1, min([cores or 1, *(quota // period for quota, period in quotas if quota > 0)]))


def available_memory() -> float:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([total if total > 0 else math.inf, *(limit for (limit,) in limits)])


@cache
def cpu_traits() -> frozenset[str]:
    """The processor's vendor and feature flags, where Linux tells them."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        wanted = (line for line in lines if line.startswith(("vendor_id", "flags")))
        return frozenset(word for line in wanted for word in line.split())
    return frozenset()


def read_ahead(table: Floats) -> None:
    """Touch each page in order now. Random reads would fetch them one by one, far more slowly."""
    table.reshape(-1)[:: mmap.PAGESIZE // table.itemsize].sum()
