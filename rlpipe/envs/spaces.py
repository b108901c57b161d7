"""Gymnasium's spaces as rlpipe's."""

from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import spaces as gym_spaces

from rlpipe.errors import InputError
from rlpipe.spaces.action import Action, Leaf
from rlpipe.spaces.images import ImagePart, looks_like_image
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces


class JointChoices(gym_spaces.MultiDiscrete):
    """A choice for each agent of a team."""

    def __init__(self, choices: Mapping[str, int]) -> None:
        super().__init__(list(choices.values()))
        self.agents = tuple(choices)


def spaces_of(observation: gym_spaces.Space[Any], action: gym_spaces.Space[Any]) -> Spaces:
    found = list(parts_of(observation, ()))
    spec = ObservationSpec(
        parts=tuple(part for part in found if isinstance(part, ObservationPart)),
        images=tuple(part for part in found if isinstance(part, ImagePart)),
    )
    if not found:
        raise InputError(f"Observations of the kind {observation} hold no numbers and no images.")
    return Spaces(observation=spec, action=_action_spec(action))


def parts_of(
    space: gym_spaces.Space[Any], path: tuple[str | int, ...]
) -> Iterator[ObservationPart | ImagePart]:
    """Text is left out."""
    if isinstance(space, gym_spaces.Dict):
        for key in sorted(space.spaces):
            yield from parts_of(space[key], (*path, key))
    elif isinstance(space, gym_spaces.Tuple):
        for position, member in enumerate(space.spaces):
            yield from parts_of(member, (*path, position))
    elif space.dtype is not None and space.dtype.kind == "U":
        return
    elif space.shape is None:
        raise InputError(f"Observations of the kind {space} are not supported: they have no shape.")
    elif str(space.dtype) == "uint8" and looks_like_image(space.shape, "uint8"):
        yield ImagePart.checked(path, space.shape, "uint8")
    else:
        yield ObservationPart(path=path, shape=space.shape)


def _action_spec(space: gym_spaces.Space[Any]) -> Action:
    if isinstance(space, JointChoices):
        whole = Action.box([0] * len(space.agents), (space.nvec - 1).tolist(), space.agents)
        return whole.changed(leaves=[Leaf(shape=space.shape, dtype="int64")], joint=True)
    if isinstance(space, gym_spaces.Discrete):
        return Action.choice(int(space.n), int(space.start))
    if isinstance(space, gym_spaces.Box) and space.low.dtype.kind == "f":
        whole = Action.box(space.low.ravel().tolist(), space.high.ravel().tolist())
        return whole.changed(leaves=[Leaf(shape=space.shape, dtype=str(space.dtype))])
    raise InputError(
        f"Actions of the kind {space} are not supported. "
        "Wrap the environment so that it takes a Box of floats or a Discrete."
    )
