"""How a checkpoint describes itself. Reading it needs no torch."""

import json
import math
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from rlpipe.config.network import NetworkSettings
from rlpipe.config.pipeline import KindName
from rlpipe.errors import InputError
from rlpipe.spaces import Spaces

FORMAT = 1
POLICY_FILE = "policy.safetensors"
METADATA_KEY = "rlpipe"


class Scaling(BaseModel):
    """Networks see `(observation - mean) / std`, `reward * reward_scale` and actions in [-1, 1]."""

    observation_mean: list[float]
    observation_std: list[float]
    reward_scale: float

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

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        return cls(observation_mean=[0.0] * size, observation_std=[1.0] * size, reward_scale=1.0)


class Label(BaseModel):
    """What the checkpoints of every kind of task say."""

    of_kind: ClassVar[KindName | None] = None

    format: int = FORMAT
    kind: KindName = "control"
    algorithm: str
    steps: int = 0
    """Pretraining's updates and fine-tuning's frames that lie behind these weights."""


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

    @property
    def inputs(self) -> int:
        """How many observed values a network takes."""
        return self.spaces.observation.size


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
        raise InputError(f"{file} is not an rlpipe checkpoint, or is damaged: {error}") from None
