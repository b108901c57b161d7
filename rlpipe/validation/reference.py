"""Scores on a scale from a random policy (0) to an expert (100)."""

from collections.abc import Sequence

from rlpipe.config.control import EpisodicPipeline
from rlpipe.validation.gate.statistics import Interval

# From D4RL (Fu et al., 2020), d4rl/infos.py. They were measured on Gym's older versions.
_D4RL = {
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}


def reference_returns(
    settings: EpisodicPipeline, logged: Sequence[float] | None
) -> tuple[float, float] | None:
    """The user's pair, else the log's, else D4RL's for an unchanged task. None for estimates."""
    env = settings.env
    if env is None:
        return None
    if settings.validation.reference is not None:
        return settings.validation.reference
    if logged and logged[0] < logged[1]:
        return logged[0], logged[1]
    if env.id is None or env.kwargs or env.max_episode_steps or env.frame_skip > 1:
        return None
    return _D4RL.get(env.id.rsplit("-v", 1)[0])


def normalise(score: Interval, reference: tuple[float, float]) -> Interval:
    random, expert = reference
    mean, low, high = (
        100 * (value - random) / (expert - random) for value in (score.mean, score.low, score.high)
    )
    return Interval(mean=mean, low=low, high=high)
