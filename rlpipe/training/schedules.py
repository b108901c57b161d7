"""How the log's share of a batch and the chance of a random choice move over a stage."""

import math

from rlpipe.config.deterministic import FinetuneDQN
from rlpipe.config.optimizers import Shape
from rlpipe.config.stage import OffPolicySettings


def _remaining(shape: Shape, progress: float) -> float:
    """From 1 at the start to 0 at `progress` 1 and beyond. A constant stays at 1."""
    if shape == "constant":
        return 1.0
    if shape == "linear":
        return max(0.0, 1.0 - progress)
    return 0.5 + 0.5 * math.cos(math.pi * min(progress, 1.0))


def offline_share(settings: OffPolicySettings, frames: int, below_log: bool = False) -> float:
    left = _remaining(settings.anneal, frames / (settings.anneal_frames or settings.frames))
    share = settings.offline_fraction * left + settings.final_offline_fraction * (1.0 - left)
    if (floor := settings.offline_floor) is None:
        floor = 0.0 if settings.anneal_frames else settings.offline_fraction / 2
    return max(share, floor) if below_log else share


def epsilon(settings: FinetuneDQN, pretrained: bool, frames: int) -> float:
    """The chance of a random choice."""
    first = (0.1 if pretrained else 1.0) if settings.epsilon is None else settings.epsilon
    left = _remaining("linear", frames / (settings.epsilon_frames or settings.frames / 5))
    return first * left + settings.final_epsilon * (1 - left)
