"""What stands in for the log of a pipeline without `data`: the environment's spaces, no rows."""

import math
from pathlib import Path

from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import write_empty_dataset
from rlpipe.envs.make import describe_env
from rlpipe.errors import InputError
from rlpipe.ingest.findings import LogSummary
from rlpipe.ingest.limits import Limits, with_given_values
from rlpipe.spaces.specs import Spaces


def write_no_log(env: EnvSettings, out: Path, image_size: int | None, limits: Limits) -> LogSummary:
    spaces = describe_env(env).spaces
    action = with_given_values(spaces.action, limits)
    if not all(map(math.isfinite, action.low + action.high)):
        raise InputError(
            f"{env.label} has unbounded actions, and there is no log to take bounds from. Give "
            "its action space finite ones."
        )
    spaces = Spaces(observation=spaces.observation.brought_to(image_size), action=action)
    write_empty_dataset(out, spaces)
    return LogSummary(
        observation_size=spaces.observation.size,
        images={image.label: image.shape for image in spaces.observation.images},
        action=str(action),
        action_parts=dict(zip(action.labels, map(str, action.parts), strict=True)),
    )
