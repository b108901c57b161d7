"""What this machine offers, within a container's limits, and what cannot fit it. No torch."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

from rlpipe.config.control import NetworkSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Layout
from rlpipe.errors import InputError
from rlpipe.spaces.specs import Floats, Spaces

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


def check_memory(
    section: OfflineSettings | OnlineSettings, network: NetworkSettings | None, spaces: Spaces
) -> None:
    """Each size is a lower bound. `network` is None where it is not ours to shape."""
    row, values = Layout.of(spaces).width, {}
    widths = network.hidden if network and not network.factory else ()
    critics = network.critics if network else 1
    weights = sum(a * b for a, b in pairwise([spaces.observation.size, *widths]))
    # A trained weight comes with its gradient and Adam's two moments.
    values["network.hidden and network.critics"] = 4 * weights * (critics + 1)
    rows = min(section.critic_rows, getattr(section, "rollout", section.critic_rows))
    values[f"{section.stage}.batch_size"] = (
        rows * (row + critics * sum(widths)) + 4 * section.batch_size * spaces.observation.pixels
    )
    if isinstance(section, OnlineSettings):
        values[f"{section.stage}.frames"] = section.frames * row
    setting, most = max(values, key=values.__getitem__), available_memory()
    if 4 * values[setting] > most:
        raise InputError(
            f"{setting}: this would take at least {4 * values[setting] / 1e9:,.0f} GB, and the "
            f"machine has {most / 1e9:,.1f} GB. Lower it."
        )
