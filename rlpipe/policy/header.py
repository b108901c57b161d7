"""How a checkpoint describes itself. Reading it needs no torch."""

import json
import math
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator
from safetensors import SafetensorError, safe_open

from rlpipe.config.control import NetworkSettings
from rlpipe.config.pipeline import KindName
from rlpipe.errors import InputError
from rlpipe.policy.history import History, Limits
from rlpipe.policy.other_libraries import explanation
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import Spaces
from rlpipe.store.documents import checksum, digest_of

FORMAT = 4
"""Format 1 has no checksum."""
POLICY_FILE = "policy.safetensors"
METADATA_KEY = "rlpipe"


class Scaling(BaseModel):
    """Networks see `(observation - mean) / std`, `reward * reward_scale` and actions in [-1, 1]."""

    observation_mean: list[float]
    observation_std: list[float]
    reward_scale: float
    action_range: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """What [-1, 1] stands for in each amount, if not its bounds. Later limits do not shift it."""

    @classmethod
    def fit(
        cls, mean: list[float], std: list[float], reward_mean: float, reward_std: float
    ) -> "Scaling":
        # A column that never moved keeps its units: dividing by rounding noise would turn its
        # first real change into an enormous input.
        spread = [
            s if s > 1e-6 * abs(m) + 1e-12 else max(abs(m), 1.0)
            for m, s in zip(mean, std, strict=True)
        ]
        # The typical size of a reward, unlike the range of returns, is sound on a narrow log.
        typical = math.hypot(reward_mean, reward_std)
        return cls(observation_mean=mean, observation_std=spread, reward_scale=1 / (typical or 1.0))


class Label(BaseModel):
    """What the checkpoints of every kind of task say."""

    of_kind: ClassVar[KindName | None] = None

    format: int = 1
    kind: KindName = "control"
    algorithm: str
    steps: int = 0
    """Pretraining's updates and fine-tuning's frames that lie behind these weights."""
    checksum: str | None = Field(default=None, exclude=True)
    """Of the file that it was read from."""


class Header(Label):
    of_kind: ClassVar[KindName | None] = "control"

    spaces: Spaces
    network: NetworkSettings
    scaling: Scaling
    gamma: float
    learned: tuple[str, ...] = ("actor", "critics", "value")
    """The networks that `algorithm` trained. The others are as an earlier stage left them."""
    greedy: bool = False
    """Whether the policy is the critics' best choice, and not the actor's."""
    masked: bool = False
    """Whether training had action masks beside the observations."""
    history: History | None = None
    limits: Limits | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_parts(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Release 0.2 kept an action's limits apart from it."""
        limits = stored.get("limits")
        if not isinstance(limits, dict) or "action" in limits:
            return stored
        action = Spaces.model_validate(stored["spaces"]).action
        if limits["low"]:
            moves = zip(
                action.between(limits["low"], limits["high"]).parts, limits["max_move"], strict=True
            )
            action = action.changed(parts=[p.model_copy(update={"max_move": m}) for p, m in moves])
        return stored | {"limits": limits | {"action": action}}

    @model_validator(mode="after")
    def _fits_the_spaces(self) -> Self:
        history, limits = self.history, self.limits
        readings, action = self.spaces.observation.size, self.spaces.action
        if history and (history.readings, len(history.rest)) != (readings, action.size):
            raise ValueError("its history does not fit its spaces")
        if history and not set(history.holds) <= set(range(action.columns)):
            raise ValueError("its history does not fit its spaces")
        if limits and (
            limits.action.columns != action.columns
            or not all(0 <= each.entry < readings for each in limits.readings)
            or (limits.action.remembers and not history)
        ):
            raise ValueError("its limits do not fit its spaces")
        return self

    @property
    def action(self) -> Action:
        """Under its limits. It is `spaces.action` that says how actions are encoded."""
        return self.limits.action if self.limits else self.spaces.action

    @property
    def inputs(self) -> int:
        """How many observed values a network takes, besides pixels."""
        return self.history.size if self.history else self.spaces.observation.size


Described = TypeVar("Described", bound=Label)


def checkpoint_file(path: str | Path) -> Path:
    """The checkpoint itself, given it or the folder that holds it."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= POLICY_FILE
    if not file.is_file():
        raise InputError(
            f"There is no checkpoint at {file}. Give the `policy` or `path` that a pretraining "
            "or fine-tuning stage printed."
        )
    return file


def read_header(path: str | Path, described: type[Described]) -> Described:
    file = checkpoint_file(path)
    try:
        with safe_open(file, framework="numpy") as tensors:
            document = json.loads((tensors.metadata() or {})[METADATA_KEY])
        if document["format"] > FORMAT:
            raise InputError(
                f"{file} has checkpoint format {document['format']}, and this rlpipe reads up to "
                f"{FORMAT}. Upgrade rlpipe."
            )
        kind = Label.model_validate(document).kind
        if described.of_kind not in (None, kind):
            raise InputError(f"{file} is of `kind: {kind}`, where {described.of_kind} is needed.")
        return described.model_validate(document)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, ValidationError) as error:
        damaged = f"{file} is not an rlpipe checkpoint, or is damaged: {error}"
        raise InputError(explanation(file) or damaged) from None


def acting_digest(file: Path) -> str:
    """The same for checkpoints that differ only in their critics and in how they were trained."""
    if read_header(file, Label).kind == "language":
        return checksum(file)
    with safe_open(file, framework="numpy") as tensors:
        header = json.loads(tensors.metadata()[METADATA_KEY])
        idle = ("target_critics.", "value.", *(() if header.get("greedy") else ("critics.",)))
        acting = [name for name in sorted(tensors.keys()) if not name.startswith(idle)]
        weights = [sha256(tensors.get_tensor(name).tobytes()).hexdigest() for name in acting]
    past = ("algorithm", "steps", "learned", "checksum")
    return digest_of([weights, {key: value for key, value in header.items() if key not in past}])
