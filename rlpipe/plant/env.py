"""How a pipeline names its learned simulator as an environment. It needs no torch."""

from pathlib import Path

from rlpipe.config.env import EnvSettings

EPISODE_STEPS = 250


def env_settings(simulator: Path, dataset: Path) -> EnvSettings:
    """From the folders that `fit` and `ingest` wrote."""
    return EnvSettings(
        factory="rlpipe.plant.gym_env:LearnedEnv",
        kwargs={"simulator": str(simulator), "dataset": str(dataset)},
        max_episode_steps=EPISODE_STEPS,
    )
