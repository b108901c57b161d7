"""What every stage is given, and what every stage returns."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.kinds.base import Kind, kind_of
from rlpipe.policy.header import Label, checkpoint_file, read_header
from rlpipe.progress import Progress, silent
from rlpipe.store.artifact import Artifact
from rlpipe.store.documents import checksum
from rlpipe.store.store import Store
from rlpipe.validation.own_controller import OwnPolicy


@dataclass(frozen=True)
class Run:
    settings: PipelineSettings
    store: Store
    progress: Progress = silent

    @cached_property
    def kind(self) -> Kind[Any]:
        return kind_of(self.settings)


class StageResult(BaseModel):
    """A stage's part of `--json`, and the small reference that later stages take."""

    path: str
    reused: bool
    seconds: float


class ArtifactResult(StageResult):
    artifact: Artifact = Field(exclude=True, repr=False)


@dataclass(frozen=True)
class PolicyRef:
    """A checkpoint file on this machine, from this store or from anywhere else."""

    path: Path
    content: str
    """The file's SHA-256."""
    origin: str | None = None
    """The artifact in this store that holds it, as `stage/identity`."""
    own: OwnPolicy | None = None
    """The user's function or ONNX file, if it is no checkpoint. Only validation takes that."""


def policy_at(path: str | Path) -> PolicyRef:
    """The checkpoint that a user named, by its file or its folder."""
    file = checkpoint_file(path).absolute()
    read_header(file, Label)
    return PolicyRef(file, checksum(file))


class TrainingResult(ArtifactResult):
    policy: str
    """The checkpoint that it hands on, a path for `load_policy`."""
    best_policy: str | None
    """The checkpoint at the curve's highest point, where there is a curve."""
    updates: int
    curve: list[tuple[int, float]]
    resumed_from: int | None
    overrides: int = 0
    """The frames in which the environment applied another action than the policy's."""
    warnings: list[str]
    runtime: dict[str, str | int | bool]
    """What each `auto` under `runtime` became."""

    @property
    def checkpoint(self) -> PolicyRef:
        path = Path(self.policy)
        return PolicyRef(path, self.artifact.manifest.files[path.name], self.artifact.reference)
