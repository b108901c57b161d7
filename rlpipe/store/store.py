"""The store: artifacts by their recipe, and small named objects."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from rlpipe.store.artifact import Artifact, Manifest, Recipe, checksum
from rlpipe.store.checkpoints import Checkpoints


@dataclass(frozen=True)
class Workspace:
    out: Path
    """An empty folder on this machine, whose files become the artifact."""
    checkpoints: Checkpoints
    """They outlive a failed attempt."""


class Store:
    """Keys are relative POSIX paths. A pipeline's own objects lie under `<name>/`."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)

    def find(self, recipe: Recipe) -> Artifact | None:
        return self.get(f"{recipe.stage}/{recipe.identity}")

    def get(self, reference: str) -> Artifact | None:
        folder = self._root / "_artifacts" / reference
        if not (folder / "manifest.json").exists():
            return None
        return Artifact(
            folder, Manifest.model_validate_json((folder / "manifest.json").read_text())
        )

    def build(
        self, recipe: Recipe, make: Callable[[Workspace], dict[str, Any]]
    ) -> tuple[Artifact, bool]:
        """The recipe's artifact, and whether it was reused. `make` returns its summary."""
        with self.lock(f"{recipe.stage}-{recipe.identity}"):
            if found := self.find(recipe):
                return found, True
            work = self._root / "_work" / recipe.stage / recipe.identity
            out = work / "out"
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir(parents=True)
            summary = make(Workspace(out, Checkpoints(work / "checkpoints")))
            files = sorted(path for path in out.rglob("*") if path.is_file())
            manifest = Manifest(
                stage=recipe.stage,
                identity=recipe.identity,
                settings=recipe.settings,
                inputs=recipe.inputs,
                parents=recipe.parents,
                files={path.relative_to(out).as_posix(): checksum(path) for path in files},
                summary=summary,
            )
            (out / "manifest.json").write_text(manifest.model_dump_json(indent=1))
            folder = self._root / "_artifacts" / recipe.stage / recipe.identity
            folder.parent.mkdir(parents=True, exist_ok=True)
            out.rename(folder)
            shutil.rmtree(work)
            return Artifact(folder, manifest), False

    def lock(self, name: str) -> AbstractContextManager[object]:
        """Be the only holder of `name` among all processes that use the store."""
        (self._root / "_locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self._root / "_locks" / name)

    def read(self, key: str) -> bytes | None:
        path = self._root / key
        return path.read_bytes() if path.exists() else None

    def write(self, key: str, content: bytes) -> None:
        """Replace the object: a reader sees the old content or the new, never a part."""
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        aside = path.with_name(f".{path.name}.part")
        aside.write_bytes(content)
        aside.replace(path)

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    def keys(self, prefix: str) -> list[str]:
        """Every key below the folder `prefix`, sorted."""
        files = (path for path in (self._root / prefix).rglob("*") if path.is_file())
        return sorted(path.relative_to(self._root).as_posix() for path in files)

    def local(self, key: str) -> Path:
        """The object as a file on this machine."""
        return self._root / key


def open_store(location: str) -> Store:
    return Store(location)
