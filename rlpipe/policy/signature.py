"""What a policy takes and gives, which is also an ONNX file's metadata. It needs no torch."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from rlpipe.spaces.action import Action, Part
from rlpipe.spaces.derived import Derived
from rlpipe.spaces.images import ImagePart
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces, reading_names

FORMAT = 4


def image_inputs(images: Sequence[ImagePart]) -> dict[str, ImagePart]:
    """By the ONNX file's names for them."""
    return {f"image_{n}" if n else "image": image for n, image in enumerate(images)}


class Signature(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: int = 1
    observation_names: tuple[str, ...]
    observation_parts: tuple[ObservationPart, ...]
    derived: Derived = Field(default=Derived(), exclude_if=lambda derived: not derived)
    """How the observation's last entries follow from the coming values and the time."""
    images: tuple[ImagePart, ...] = ()
    action: Action
    """Under the limits that it was trained with."""
    space: Action
    """Without them. It says how the state encodes an action."""
    action_kind: str
    action_names: tuple[str, ...] | None
    """The log's, if it had any."""
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    max_move: tuple[float | None, ...] | None = None
    choices: tuple[int, ...] | None = None
    """The first and the last discrete action."""
    history: int | None = None
    """How many steps the state holds, if there is one."""
    moves: bool | None = None
    """Whether an action is a move from the position. None where an older file does not say."""
    known_low: tuple[float, ...] | None = None
    known_high: tuple[float, ...] | None = None
    """The readings beyond which the clone acts, if there is one."""

    @model_validator(mode="before")
    @classmethod
    def _with_parts(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """The files of releases 0.1 and 0.2 have no `action`."""
        if "action" in stored:
            return stored
        if choices := stored.get("choices"):
            action = Action.choice(choices[1] - choices[0] + 1, choices[0])
        else:
            low, high = stored["action_low"], stored["action_high"]
            ranges = zip(low, high, stored.get("max_move") or [None] * len(low), strict=True)
            action = Action.of(*(Part(low=a, high=b, max_move=most) for a, b, most in ranges))
        action = action.named(stored.get("action_names") or ())
        return stored | {"action": action, "space": action}

    @classmethod
    def of(cls, spaces: Spaces, action: Action, **more: object) -> "Signature":
        space = spaces.action
        discrete = space.kind == "discrete"
        return cls(
            format=FORMAT,
            observation_names=reading_names(spaces.observation),
            observation_parts=spaces.observation.parts,
            derived=spaces.observation.derived,
            images=spaces.observation.images,
            action=action,
            action_kind=space.kind,
            action_names=space.names,
            action_low=() if discrete else action.low,
            action_high=() if discrete else action.high,
            space=space,
            max_move=tuple(part.max_move for part in action.parts) if action.remembers else None,
            choices=(space.start, space.start + space.size - 1) if discrete else None,
            **more,
        )

    @cached_property
    def observation(self) -> ObservationSpec:
        parts, derived = self.observation_parts, self.derived
        return ObservationSpec(parts=parts, images=self.images, derived=derived)

    @cached_property
    def readings(self) -> tuple[str, ...]:
        """The names of the observations that the plant gives."""
        return self.observation_names[: self.observation.logged.size]

    @property
    def discrete(self) -> bool:
        return self.action_kind == "discrete"

    @cached_property
    def actions(self) -> tuple[str, ...]:
        """A name for each action, such as `action[0]` where the log had none."""
        return self.action.labels

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("action", "next_state", "status") if self.history else ("action", "status")

    @property
    def state_shape(self) -> tuple[int, int]:
        """Each step has the readings and pixels, the action before them, and 1 if it is known."""
        observed = len(self.observation_names) + self.observation.pixels
        return self.history or 0, observed + self.space.size + 1
