"""What every stage is given, and what every stage returns."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from pydantic import BaseModel, Field, computed_field

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.kinds.base import Kind, kind_of
from rlpipe.policy.header import POLICY_FILE, Label, checkpoint_file, read_header
from rlpipe.progress import Progress, silent
from rlpipe.store.artifact import BEST_POLICY_FILE, Artifact, Recipe
from rlpipe.store.documents import checksum
from rlpipe.store.registry import Registry
from rlpipe.store.store import Store, Workspace
from rlpipe.validation.own_controller import OwnPolicy

Result = TypeVar("Result")
Built = TypeVar("Built", bound="ArtifactResult")


class Runner(Protocol):
    """Carries out one stage: directly, with retries, or as a Prefect task."""

    def __call__(self, name: str, work: Callable[..., Result], *inputs: Any) -> Result: ...


def directly(name: str, work: Callable[..., Result], *inputs: Any) -> Result:
    return work(*inputs)


@dataclass(frozen=True)
class Run:
    settings: PipelineSettings
    store: Store
    progress: Progress = silent
    runner: Runner = directly

    @cached_property
    def kind(self) -> Kind[Any]:
        return kind_of(self.settings)

    @cached_property
    def registry(self) -> Registry:
        """It exports each champion, if the pipeline asks."""
        export = self.kind.onnx if self.settings.export.onnx else None
        return Registry(self.store, self.settings.name, export)

    def step(self, name: str, stage: Callable[..., Result], *inputs: Any) -> Result:
        """Have the runner call `stage` with this run and the inputs."""
        return self.runner(name, partial(stage, self), *inputs)

    def build(
        self, recipe: Recipe, make: Callable[[Workspace], dict[str, Any]], result: type[Built]
    ) -> Built:
        began = time.perf_counter()
        artifact, reused = self.store.build(recipe, make)
        return result.of(artifact, reused=reused, seconds=time.perf_counter() - began)


class StageResult(BaseModel):
    """A stage's part of `--json`, and the small reference that later stages take."""

    path: str
    reused: bool
    seconds: float


class ArtifactResult(StageResult):
    artifact: Artifact = Field(exclude=True, repr=False)

    @classmethod
    def of(cls, artifact: Artifact, **more: Any) -> Self:
        """Its summary gives the other fields. Unless `more` says otherwise, it was reused."""
        found = {"artifact": artifact, "path": str(artifact.path), "reused": True, "seconds": 0}
        return cls(**found | artifact.manifest.summary | more)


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
    updates: int
    curve: list[tuple[int, float]]
    resumed_from: int | None
    choice: str | None = None
    """What `algorithm: auto` chose, and why."""
    overrides: int = 0
    """The frames in which the environment applied another action than the policy's."""
    warnings: list[str]
    runtime: dict[str, str | int | bool]
    """What each `auto` under `runtime` became."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def policy(self) -> str:
        """The checkpoint that it hands on, a path for `load_policy`."""
        return str(self.artifact.path / POLICY_FILE)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def best_policy(self) -> str | None:
        """The checkpoint at the curve's highest point, where there is a curve."""
        has_best = BEST_POLICY_FILE in self.artifact.manifest.files
        return str(self.artifact.path / BEST_POLICY_FILE) if has_best else None

    @property
    def checkpoint(self) -> PolicyRef:
        path = Path(self.policy)
        return PolicyRef(path, self.artifact.manifest.files[path.name], self.artifact.reference)
