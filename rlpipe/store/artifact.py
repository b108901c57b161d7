"""What an artifact is: the recipe that identifies it, and the manifest that describes it."""

import platform
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pydantic import field_validator

from rlpipe.store.disk import files_below
from rlpipe.store.documents import DamagedError, Document, checksum, digest_of
from rlpipe.store.secrets import redact

MANIFEST = "manifest.json"
BEST_POLICY_FILE = "best.safetensors"
_LIBRARIES = ("rlpipe", "torch", "torchrl", "tensordict", "gymnasium", "numpy", "safetensors")


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def is_relative_key(key: str) -> bool:
    """Whether it stays inside the folder that it is joined to."""
    return "\0" not in key and not {"", ".", ".."} & set(key.split("/"))


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a stage's result."""

    stage: str
    settings: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each input's content, by role."""
    parents: dict[str, str] = field(default_factory=dict)
    """The artifacts that the inputs came from, as `stage/identity`. Lineage only."""
    revision: int = 0
    """Raise it when a change to the stage's code corrects its results, to have them made again."""

    @property
    def identity(self) -> str:
        return digest_of([self.stage, self.settings, self.inputs, self.revision])[:20]

    @property
    def reference(self) -> str:
        return f"{self.stage}/{self.identity}"


class Manifest(Document):
    stage: str
    identity: str
    created: datetime
    settings: dict[str, Any]
    inputs: dict[str, str]
    parents: dict[str, str]
    libraries: dict[str, str]
    files: dict[str, str]
    """The SHA-256 of each file, by its relative path."""
    summary: dict[str, Any]

    @field_validator("files")
    @classmethod
    def _inside_the_artifact(cls, files: dict[str, str]) -> dict[str, str]:
        if not all(map(is_relative_key, files)):
            raise ValueError("a file lies outside the artifact")
        return files

    @classmethod
    def of(cls, recipe: Recipe, folder: Path, summary: dict[str, Any]) -> "Manifest":
        return cls(
            stage=recipe.stage,
            identity=recipe.identity,
            created=datetime.now(UTC),
            settings=redact(recipe.settings),
            inputs=recipe.inputs,
            parents=recipe.parents,
            libraries=library_versions(),
            files={
                path.relative_to(folder).as_posix(): checksum(path) for path in files_below(folder)
            },
            summary=redact(summary),
        )

    @property
    def reference(self) -> str:
        return f"{self.stage}/{self.identity}"

    @property
    def content(self) -> str:
        """A digest of all its files."""
        return digest_of(self.files)


@dataclass(frozen=True)
class Artifact:
    """A small reference to a finished, checked artifact. `path` is a folder on this machine."""

    path: Path
    manifest: Manifest

    @property
    def reference(self) -> str:
        return self.manifest.reference

    @property
    def content(self) -> str:
        return self.manifest.content

    def file_with(self, sha256: str) -> Path | None:
        files = self.manifest.files
        return next((self.path / name for name in files if files[name] == sha256), None)


def check_file(path: Path, sha256: str | None, where: str) -> None:
    if not path.is_file():
        raise DamagedError(f"{where} is missing.")
    if sha256 is not None and checksum(path) != sha256:
        raise DamagedError(f"{where} is damaged: it does not match its checksum.")
