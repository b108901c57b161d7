"""Gymnasium's spaces as rlpipe's."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rlpipe.errors import InputError
from rlpipe.spaces.action import Action, Leaf, Part
from rlpipe.spaces.images import ImagePart, looks_like_image
from rlpipe.spaces.nesting import leaves_of, nested
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces

_ARRAYS = (gym_spaces.Box, gym_spaces.Discrete, gym_spaces.MultiDiscrete, gym_spaces.MultiBinary)
_MOST_PARTS = 100_000


class JointChoices(gym_spaces.MultiDiscrete):
    """A choice for each agent of a team."""

    def __init__(self, choices: Mapping[str, int]) -> None:
        super().__init__(list(choices.values()))
        self.agents = tuple(choices)


def spaces_of(observation: gym_spaces.Space[Any], action: gym_spaces.Space[Any]) -> Spaces:
    found = list(parts_of(observation))
    spec = ObservationSpec(
        parts=tuple(part for part in found if isinstance(part, ObservationPart)),
        images=tuple(part for part in found if isinstance(part, ImagePart)),
    )
    if not found:
        raise InputError(f"Observations of the kind {observation} hold no numbers and no images.")
    return Spaces(observation=spec, action=action_of(action))


def parts_of(whole: gym_spaces.Space[Any]) -> Iterator[ObservationPart | ImagePart]:
    """Text is left out."""
    for path, space in leaves_of(whole):
        if space.dtype is not None and space.dtype.kind == "U":
            continue
        if space.shape is None:
            raise InputError(
                f"Observations of the kind {space} are not supported: they have no shape."
            )
        if str(space.dtype) == "uint8" and looks_like_image(space.shape, "uint8"):
            yield ImagePart.checked(path, space.shape, "uint8")
        else:
            yield ObservationPart(path=path, shape=space.shape)


def action_of(space: gym_spaces.Space[Any]) -> Action:
    if isinstance(space, JointChoices):
        whole = Action.box([0] * len(space.agents), (space.nvec - 1).tolist(), space.agents)
        return whole.changed(leaves=[Leaf(shape=space.shape, dtype="int64")], joint=True)
    leaves, parts = [], []
    for path, member in leaves_of(space):
        where = f"The action's part {'.'.join(map(str, path))!r} is" if path else "Actions are"
        if not isinstance(member, _ARRAYS) or not all(isinstance(key, str | int) for key in path):
            raise InputError(
                f"{where} {member}, which is not supported. Use Box, Discrete, MultiDiscrete and "
                "MultiBinary, alone or in a Dict or Tuple."
            )
        leaves.append(Leaf(path=path, shape=member.shape, dtype=str(member.dtype)))
        if leaves[-1].size > _MOST_PARTS:
            raise InputError(
                f"{where} {leaves[-1].size:,} values, and may be {_MOST_PARTS:,} at most."
            )
        parts += _action_parts(member)
    if not parts:
        raise InputError(f"Actions are {space}, which holds nothing.")
    return Action(parts=tuple(parts), leaves=tuple(leaves))


def _action_parts(space: Any) -> list[Part]:
    if isinstance(space, gym_spaces.MultiBinary):
        return [Part.choice((0, 1))] * math.prod(space.shape)
    if not isinstance(space, gym_spaces.Box):
        counts = np.ravel(space.nvec if space.shape else space.n).tolist()
        pairs = zip(np.ravel(space.start).tolist(), counts, strict=True)
        return [Part.choice(range(start, start + count)) for start, count in pairs]
    step = None if space.dtype.kind == "f" else 1
    low = np.where(space.bounded_below, space.low, -np.inf).ravel().tolist()
    high = np.where(space.bounded_above, space.high, np.inf).ravel().tolist()
    return [
        Part.choice((a, b)) if step and b - a <= 1 else Part(low=a, high=b, step=step)
        for a, b in zip(low, high, strict=True)
    ]


def space_of(action: Action) -> gym_spaces.Space[Any]:
    """One that `action_of` reads as this action, as far as Gymnasium can say it."""
    members: list[Any] = []
    parts = iter(action.parts)
    for leaf in action.leaves:
        own = list(itertools.islice(parts, leaf.size))
        low, high = np.array([(p.low, p.high) for p in own]).T.reshape(2, *leaf.shape)
        counts, dtype = (high - low + 1), np.dtype(leaf.dtype).type
        if "int" not in leaf.dtype or [len(p.values) for p in own] != counts.ravel().tolist():
            members.append(
                gym_spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), dtype=dtype)
            )
        elif not leaf.shape:
            members.append(gym_spaces.Discrete(int(counts), start=int(low)))
        elif leaf.dtype == "int8" and not low.any() and (counts == 2).all():
            members.append(gym_spaces.MultiBinary(leaf.shape if len(leaf.shape) > 1 else leaf.size))
        else:
            members.append(gym_spaces.MultiDiscrete(counts, dtype, start=low))
    return joined(nested([leaf.path for leaf in action.leaves], members))


def joined(tree: Any) -> gym_spaces.Space[Any]:
    """Dicts and tuples of spaces, as one space."""
    if isinstance(tree, dict):
        return gym_spaces.Dict({key: joined(member) for key, member in tree.items()})
    return gym_spaces.Tuple(map(joined, tree)) if isinstance(tree, tuple) else tree
