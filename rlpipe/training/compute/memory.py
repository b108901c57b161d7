"""Refusing sizes that cannot fit this machine, before anything is allocated. Needs no torch."""

from itertools import pairwise

from rlpipe.config.network import NetworkSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Layout
from rlpipe.errors import InputError
from rlpipe.spaces.specs import Spaces
from rlpipe.training.compute.machine import available_memory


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
