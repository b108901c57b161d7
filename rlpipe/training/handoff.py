"""Where a stage's networks come from: an earlier checkpoint, or nothing. Needs no torch."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from rlpipe.config import schema
from rlpipe.config.control import ControlPipeline, EpisodicPipeline
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.policy.header import Header, Scaling, read_header
from rlpipe.policy.history import Limits
from rlpipe.spaces.specs import Spaces
from rlpipe.training.history import history_for, limits_for

logger = logging.getLogger(__name__)

Section = OfflineSettings | OnlineSettings
_NAMES = {"actor": "actor", "critics": "critics", "value": "value function"}


class Inputs(NamedTuple):
    """What a trainer is built from, besides the settings."""

    dataset: Path
    start: Path | None = None
    """A checkpoint. Without one, the networks are new."""
    simulator: Path | None = None
    """The folder that `fit` wrote."""
    runtime: Any = None
    """That of the checkpoint which is resumed. It settles what is `auto`."""


def check_actions(section: Section, spaces: Spaces) -> None:
    kind = spaces.action.kind
    if kind not in section.actions:
        others = schema.sections_among(schema.types_at(ControlPipeline, (section.stage,)))
        fitting = [
            o.model_fields["algorithm"].default for o in others if kind in getattr(o, "actions", ())
        ]
        raise InputError(
            f"{section.stage}.algorithm: {section.algorithm} trains {section.actions[0]} actions "
            f"only, and these are {spaces.action.described}. Choose one of {', '.join(fitting)}."
        )


def taken_over(header: Header, section: Section, dataset: Dataset) -> Header:
    """The header of what `section` will train."""
    beside = dataset.layout.mask is not None and header.spaces.mask_entries is None
    # Training through a learned simulator leaves an earlier stage's critics fit to go on from.
    kept = header.learned if section.needs_simulator and header.steps else ()
    changes = {"learned": tuple(dict.fromkeys((*section.learns, *kept))), "greedy": section.greedy}
    return header.model_copy(update=changes | {"masked": header.masked or beside})


def not_handed_over(start: Header, section: Section) -> list[str]:
    """What `section` needs, and the checkpoint that it starts from does not give it."""
    theirs, ours = start.algorithm, section.algorithm
    notes = [
        f"{theirs} trained no {_NAMES[part]} to hand over, so {ours} must learn that first."
        for part in section.learns
        if part not in start.learned
    ]
    if start.greedy != section.greedy:
        acts = {True: "the critics' best choice", False: "the actor"}
        notes.append(
            f"{theirs} acts by {acts[start.greedy]} and {ours} by {acts[section.greedy]}, so the "
            "policy at frame 0 may differ from the checkpoint's."
        )
    return notes


def fresh_header(
    settings: EpisodicPipeline, algorithm: str, dataset: Dataset, described: type[Header]
) -> Header:
    """For new networks, with their scaling fitted on the log."""
    seen, history = dataset.statistics, history_for(settings, dataset)
    limits = limits_for(settings, dataset, history)
    scaling = Scaling.fit(
        seen.observation_mean, seen.observation_std, seen.reward_mean, seen.reward_std
    )
    if limits:
        parts = [limits.action.parts[column] for column in dataset.spaces.action.amounts]
        scaling.action_range = tuple(p.low for p in parts), tuple(p.high for p in parts)
    return described(
        kind=settings.kind,
        algorithm=algorithm,
        spaces=dataset.spaces,
        network=settings.network,
        scaling=scaling,
        gamma=settings.gamma,
        history=history,
        limits=limits,
    )


def continued_header(
    settings: EpisodicPipeline,
    algorithm: str,
    dataset: Dataset,
    start: Path,
    described: type[Header],
) -> Header:
    """For going on from `start`, whose network, scaling and history hold.

    Ingest has fitted the dataset's spaces to the environment, so one comparison serves both.
    """
    header = read_header(start, described)
    theirs, sides = dataset.spaces, (f"the checkpoint {start}", "the log and the environment")
    if why := header.spaces.mismatch(theirs, *sides) or header.spaces.bounds_mismatch(
        theirs, *sides
    ):
        raise InputError(
            f"Cannot fine-tune: {why}. Start from a checkpoint of this task, trained with the "
            "same `env` or `data.action_bounds`."
        )
    if (images := header.spaces.observation.images) != theirs.observation.images:
        raise InputError(
            f"Cannot fine-tune: {sides[0]} sees smaller or larger images. Set `images.size` to "
            f"{images[0].longest or 'null'}."
        )
    if header.network.factory and not settings.network.factory:
        raise InputError(
            f"Cannot fine-tune: the networks of {start} came from {header.network.factory}. "
            "Name that as `network.factory` in the pipeline file."
        )
    if header.network.as_json() != settings.network.as_json():
        logger.info("The checkpoint's network holds: %s.", header.network)
    if header.gamma != settings.gamma:
        logger.warning(
            "The checkpoint's critics were trained with gamma %g, and must adapt to %g.",
            header.gamma,
            settings.gamma,
        )
    limits = _continued_limits(settings, dataset, header, start)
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
    return header.model_copy(update=changes | {"limits": limits})


def _continued_limits(
    settings: EpisodicPipeline, dataset: Dataset, header: Header, start: Path
) -> Limits | None:
    """The pipeline's, or the checkpoint's if it has none."""
    history, wanted = header.history, getattr(settings, "history", 1)
    steps = history.lags if history else 1
    if wanted not in (steps, "auto"):
        logger.warning(
            "The checkpoint's history of %d holds, and not `history: %d`.", steps, wanted
        )
    limits = limits_for(settings, dataset, history)
    if limits and limits.action.remembers and not history:
        raise InputError(
            f"Cannot fine-tune: `limits` has a `max_move` or `min_hold`, but the checkpoint "
            f"{start} does not act by moves. Start from one that was trained with it."
        )
    if limits and history and limits.action.min_hold > history.steps:
        raise InputError(
            f"Cannot fine-tune: `min_hold` is {limits.action.min_hold} steps, but the checkpoint "
            f"{start} keeps only {history.steps}. Start from one that was trained with it."
        )
    return limits or header.limits
