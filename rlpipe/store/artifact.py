"""What an artifact is: the recipe that identifies it, and the manifest that describes it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a stage's result."""

    stage: str
    settings: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each input's content, by role."""
    parents: dict[str, str] = field(default_factory=dict)
    """The artifacts that the inputs came from, as `stage/identity`. Lineage only."""

    @property
    def identity(self) -> str:
        return digest_of([self.stage, self.settings, self.inputs])[:20]


class Manifest(BaseModel):
    format: int = 1
    stage: str
    identity: str
    settings: dict[str, Any]
    inputs: dict[str, str]
    parents: dict[str, str]
    files: dict[str, str]
    """The SHA-256 of each file, by its relative path."""
    summary: dict[str, Any]


@dataclass(frozen=True)
class Artifact:
    """A small reference to a finished, checked artifact. `path` is a folder on this machine."""

    path: Path
    manifest: Manifest

    @property
    def reference(self) -> str:
        return f"{self.manifest.stage}/{self.manifest.identity}"

    @property
    def content(self) -> str:
        """A digest of all its files."""
        return digest_of(self.manifest.files)
