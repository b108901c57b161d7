"""Random transitions and a simulator to match, for benchmarks that time and do not learn."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from rlpipe.allocator import claim_process
from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset, Layout, write_dataset
from rlpipe.envs.spaces import spaces_of
from rlpipe.kinds.base import kind_of
from rlpipe.training.handoff import Inputs

OBSERVATIONS, ACTIONS, EPISODE = 17, 6, 1_000
# Like the peers: 1-step, with the actor in every update. Frames are few, as the peers collect none.
PLAIN_SAC = {
    "guard": None,
    "average_rate": None,
    "critic_warmup": 0,
    "actor_interval": 1,
    "entropy_backup": True,
    "n_step": 1,
    "frames": 1_000,
    "updates_per_frame": 20,
}


class Noise(gym.Env[Any, Any]):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (OBSERVATIONS,))
    action_space = gym.spaces.Box(-1, 1, (ACTIONS,))

    def __init__(self, seconds: float = 0) -> None:
        self.seconds = seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self.np_random.standard_normal(OBSERVATIONS), {}

    def step(self, action: Any) -> Any:
        if self.seconds:  # even a sleep of 0 gives the core away
            time.sleep(self.seconds)
        drawn = self.np_random.standard_normal(OBSERVATIONS + 1)
        return drawn[1:], drawn[0], False, False, {}


def random_dataset(folder: Path, rows: int) -> Dataset:
    spaces, random = (
        spaces_of(Noise.observation_space, Noise.action_space),
        np.random.default_rng(0),
    )
    layout = Layout.of(spaces)
    table = random.standard_normal((rows, layout.width), np.float32)
    table[:, layout.action] = random.uniform(-0.99, 0.99, (rows, ACTIONS))
    table[:, layout.terminated] = table[:, layout.last] = 0
    table[EPISODE - 1 :: EPISODE, layout.last] = 1
    write_dataset(folder, spaces, table)
    return Dataset(folder)


@contextmanager
def random_trainer(
    dataset: Dataset,
    algorithm: str,
    width: int,
    step_seconds: float = 0,
    layer_norm: bool = False,
    runtime: dict[str, Any] | None = None,
    **section: Any,
) -> Iterator[Any]:
    stage = "finetune" if algorithm == "sac" else "pretrain"
    document = {
        "name": "timed",
        "env": {"factory": "random_task:Noise", "kwargs": {"seconds": step_seconds}},
        "data": {"path": str(dataset.folder)},
        "network": {"hidden": [width, width], "layer_norm": layer_norm},
        "runtime": runtime or {},
        stage: {"algorithm": algorithm, "eval_interval": 0, **section},
    }
    settings = ControlPipeline.model_validate(document)
    claim_process()  # as the command line does
    yield kind_of(settings).trainer(getattr(settings, stage), Inputs(dataset.folder))


class _TimedError(Exception):
    pass


def ms_per_update(
    trainer: Any, seconds: float = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The median of three blocks that take `seconds` in all, after the first updates."""
    marks: list[tuple[float, int]] = []

    def mark() -> None:
        updates = trainer.optimization_stepper.updates
        if updates > 2 and (not marks or clock() - marks[-1][0] >= seconds / 3):
            marks.append((clock(), updates))
        if len(marks) > 3:
            raise _TimedError  # `request_stop` would wait for the end of a tick

    trainer.register_op("post_optim", mark)
    with suppress(_TimedError):
        trainer.train()
    return 1000 * statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(marks))
