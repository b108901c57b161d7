"""Where a stage's networks come from: an earlier checkpoint, or nothing. Needs no torch."""

import logging
from pathlib import Path

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.policy.header import Header, Scaling, read_header

logger = logging.getLogger(__name__)


def fresh_header(settings: PipelineSettings, algorithm: str, dataset: Dataset) -> Header:
    """For new networks, with their scaling fitted on the log."""
    if dataset.spaces.action.kind != "continuous":
        raise InputError(
            f"The log's actions are {dataset.spaces.action}, and {algorithm} trains continuous "
            "ones only. If they are amounts and not choices, say so under `data`."
        )
    seen = dataset.statistics
    return Header(
        algorithm=algorithm,
        spaces=dataset.spaces,
        network=settings.network,
        scaling=Scaling.fit(
            seen.observation_mean, seen.observation_std, seen.reward_mean, seen.reward_std
        ),
        gamma=settings.gamma,
    )


def continued_header(
    settings: PipelineSettings, algorithm: str, dataset: Dataset, start: Path
) -> Header:
    """For going on from `start`, whose network and scaling hold.

    Ingest has fitted the dataset's spaces to the environment, so one comparison serves both.
    """
    header = read_header(start)
    theirs, sides = dataset.spaces, (f"the checkpoint {start}", "the log and the environment")
    if why := header.spaces.mismatch(theirs, *sides) or header.spaces.bounds_mismatch(
        theirs, *sides
    ):
        raise InputError(
            f"Cannot fine-tune: {why}. Start from a checkpoint of this task, trained with the "
            "same `env` or `data.action_bounds`."
        )
    if header.network.as_json() != settings.network.as_json():
        logger.info("The checkpoint's network holds: %s.", header.network)
    if header.gamma != settings.gamma:
        logger.warning(
            "The checkpoint's critics were trained with gamma %g, and must adapt to %g.",
            header.gamma,
            settings.gamma,
        )
    if header.spaces.observation.nested:  # its order of the parts holds too
        if (
            theirs.observation.nested
            and theirs.observation.parts != header.spaces.observation.parts
        ):
            raise InputError(
                f"Cannot fine-tune: observations are {header.spaces.observation} in {sides[0]}, "
                f"but {theirs.observation} in the log."
            )
        theirs = theirs.model_copy(update={"observation": header.spaces.observation})
    changes = {"algorithm": algorithm, "gamma": settings.gamma, "spaces": theirs}
    return header.model_copy(update=changes)
