"""What stands in for the log of a pipeline without `data`: the environment's spaces, no rows."""

import math
from typing import Any

from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import write_empty_dataset
from rlpipe.data.findings import LogSummary
from rlpipe.envs.identity import env_identity
from rlpipe.envs.make import describe_env
from rlpipe.errors import InputError
from rlpipe.store.artifact import Recipe
from rlpipe.store.store import Workspace


class NoLog:
    def __init__(self, env: EnvSettings | None) -> None:
        assert env is not None
        self._env = env

    def recipe(self) -> Recipe:
        return Recipe("ingest", {"data": None, "env": env_identity(self._env)}, {})

    def make(self, workspace: Workspace) -> dict[str, Any]:
        spaces = describe_env(self._env).spaces
        if not all(map(math.isfinite, spaces.action.low + spaces.action.high)):
            raise InputError(
                f"{self._env.label} has unbounded actions, and there is no log to take bounds "
                "from. Give its action space finite ones."
            )
        write_empty_dataset(workspace.out, spaces)
        return LogSummary(
            episodes=0,
            transitions=0,
            mean_return=None,
            observation_size=spaces.observation.size,
            action=str(spaces.action),
            findings=[],
            rows=0,
            dropped={},
            terminals=0,
            returns={},
            lengths={},
            action_bounds=None,
            sources=[],
            env=None,
            reference_scores=None,
        ).model_dump(mode="json")
