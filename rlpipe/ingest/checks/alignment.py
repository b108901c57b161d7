"""Giving each entry of an observation or action one place, whatever order a log has them in."""

from collections.abc import Sequence

import numpy as np

from rlpipe.data.arrays import Indices
from rlpipe.envs.make import EnvFacts
from rlpipe.errors import InputError
from rlpipe.formulas.columns import plain
from rlpipe.ingest.log import Log
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, entry_labels
from rlpipe.text import some


def align_observations(
    logs: list[Log], facts: EnvFacts | None, env_label: str, image_size: int | None = None
) -> ObservationSpec:
    """The environment's order if there is one, and else the first log's."""
    first = logs[0].header.observation
    spec, owner = (facts.spaces.observation, env_label) if facts else (first, str(logs[0].place()))
    spec = spec.brought_to(image_size)
    named = next((log for log in logs if log.header.observation.names), None)
    if named and not spec.nested and named.header.observation.size == spec.size:
        spec = spec.model_copy(update={"names": named.header.observation.names})
    for log in logs:
        own = log.header.observation
        order = None
        if not _can_be_shrunk(own, spec):
            raise InputError(
                f"{log.place()}: observations are {own}, but {spec} in {owner}, at this "
                "`images.size`. Check that they belong together."
            )
        if own.nested and spec.nested:
            order = _by_name(log, entry_labels(own), entry_labels(spec), owner)
        elif own.size != spec.size:
            raise InputError(
                f"{log.place()}: observations are {own}, but {spec} in {owner}. Check that they "
                "belong together; for a table, data.columns.observation chooses the columns."
            )
        elif own.names and spec.names and named:
            order = _by_name(log, own.names, spec.names, str(named.place()))
        elif _has_keys(own) or _has_keys(spec):
            order = _by_ending(own.names or entry_labels(own), spec.names or entry_labels(spec))
            if order is None:
                text = f"observations are {own}, and {spec} in {owner}: they are matched in order."
                log.note("warning", "observation-order", text)
        if order is not None and (order != np.arange(len(order))).any():
            log.permutations["observation"] = np.append(order, np.arange(own.size, own.columns))
        if "next_observation" in log and log.width("next_observation") != own.columns:
            raise InputError(
                f"{log.place()}: observations have {own.size} values, but next observations "
                f"have {log.width('next_observation')}."
            )
    return spec


def _can_be_shrunk(own: ObservationSpec, spec: ObservationSpec) -> bool:
    """Whether its images come to the same size. One image alone may have any name."""
    return len(own.images) == len(spec.images) and all(
        ours.to(theirs.longest).small == theirs.small
        and (ours.path == theirs.path or len(own.images) == 1)
        for ours, theirs in zip(own.images, spec.images, strict=True)
    )


def align_actions(logs: list[Log], space: Action) -> None:
    """Tables that have a column for each part are put in the order of the keys, or of the first."""
    tables = [
        (log, log.header.roles["action"])
        for log in logs
        if log.header.table and len(log.header.roles["action"]) == log.width("action") > 1
    ]
    keyed = any(isinstance(key, str) for leaf in space.leaves for key in leaf.path)
    for log, names in tables[not keyed :]:
        wanted, owner = (
            (space.labels, "the action space") if keyed else (tables[0][1], tables[0][0].place())
        )
        if len(names) == len(wanted) and (order := _by_ending(names, wanted)) is not None:
            log.permutations["action"] = order
        else:
            text = f"its actions {some(names)} are taken for {some(wanted)} of {owner}."
            log.note("warning", "action-order", text)


def _has_keys(spec: ObservationSpec) -> bool:
    return any(isinstance(key, str) for part in spec.parts for key in part.path)


def _by_name(log: Log, own: Sequence[str], wanted: Sequence[str], owner: str) -> Indices:
    if set(own) != set(wanted):
        own, wanted = ([name.casefold() for name in names] for names in (own, wanted))
    if missing := sorted(set(wanted) - set(own)):
        raise InputError(f"{log.place()}: the observation lacks {some(missing)} of {owner}.")
    if spare := sorted(set(own) - set(wanted)):
        raise InputError(f"{log.place()}: the observation has {some(spare)}, unlike {owner}.")
    positions = {name: position for position, name in enumerate(own)}
    return np.array([positions[name] for name in wanted])


def _by_ending(own: Sequence[str], wanted: Sequence[str]) -> Indices | None:
    """It matches the column `obs_speed` with the key `speed`, if every name has one such match."""
    if list(own) == list(wanted):
        return np.arange(len(own))
    mine, theirs = ([f"_{plain(name)}" for name in names] for names in (own, wanted))
    order = []
    for name in theirs:
        exact = [n for n, other in enumerate(mine) if other == name]
        ending = [n for n, other in enumerate(mine) if other.endswith(name) or name.endswith(other)]
        if len(matches := exact or ending) != 1:
            return None
        order += matches
    return np.array(order) if len(set(order)) == len(own) else None
