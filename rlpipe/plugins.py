"""Finding the code that a pipeline file names. Never give this a name from anywhere else."""

import ast
import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from functools import lru_cache, reduce
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, Protocol

from rlpipe.errors import InputError


class Located(Protocol):
    """Any section of a pipeline file."""

    def resolve(self, location: str) -> str: ...


def target_of(name: str, group: str) -> str | None:
    """`module:attribute`, given as that or as the name of an installed entry point in `group`."""
    if ":" in name:
        return name
    from importlib.metadata import entry_points

    return next((f"{e.module}:{e.attr}" for e in entry_points(group=group, name=name)), None)


def import_named(name: str, key: str, settings: Located) -> Any:
    """The object that `module:attribute` names. `key` is where the pipeline file said so."""
    module, _, attribute = name.partition(":")
    _BESIDE.look_in(settings.resolve("."))
    try:
        imported = importlib.import_module(module)
        return reduce(getattr, attribute.split("."), imported) if attribute else imported
    except Exception as error:
        raise InputError(
            f"{key}: cannot import {name}: {type(error).__name__}: {error}. "
            "The module must be installed, or lie beside the pipeline file."
        ) from error


def source_digest(name: str, key: str, settings: Located) -> str | None:
    """Of the module in `name`, and of those beside the pipeline file that it imports.

    `key` is where the pipeline file names it.
    """
    module = name.partition(":")[0]
    _BESIDE.look_in(settings.resolve("."))
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        import_named(module, key, settings)  # raises, unless the module has no file
    if spec is None or not spec.has_location:
        return None
    source = Path(str(spec.origin)).read_bytes()
    return hashlib.sha256(b"\0".join([source, *_BESIDE.imported_by(module)])).hexdigest()


@lru_cache(maxsize=256)
def _imports(source: bytes, package: str) -> list[str]:
    """Every name that may be a module which this source imports, also inside its functions."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError, ImportError):  # importing it will tell
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{each.name}" for each in node.names]
    return names


class _Beside:
    """Imports modules beside the pipeline file: after installed ones, before other folders' own.

    One process may run several pipelines, or one whose code was edited in between. Python would go
    on with the modules that it imported first, so those are forgotten.
    """

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._sources: dict[Path, bytes] = {}
        self._added: set[Path] = set()
        """The folders that we put on `sys.path`, where only the latest stays."""
        self._not_installed: set[Path] = set()

    def look_in(self, location: str) -> None:
        if "://" in location:
            return
        folder = Path(location).resolve()
        packages = [each.parent for each in folder.glob("*/__init__.py")]
        files = [*folder.glob("*.py"), *(file for p in packages for file in p.rglob("*.py"))]
        sources = {file: file.read_bytes() for file in files if file.is_file()}
        if folder == self._folder and sources == self._sources:
            return
        importlib.invalidate_caches()
        self._not_installed |= {folder, Path.cwd(), Path(sys.path[0]).resolve()}
        edited = [file for file, old in self._sources.items() if sources.get(file, old) != old]
        for file in edited:  # Python's cache goes by whole seconds.
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()
        self._forget(folder, bool(edited))
        self._folder, self._sources = folder, sources
        sys.path[:] = [entry for entry in sys.path if Path(entry) not in self._added]
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
            self._added.add(folder)
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def imported_by(self, module: str) -> list[bytes]:
        """The sources of the folder's other modules that run with this one, if it lies there."""
        files = {
            ".".join(file.relative_to(str(self._folder)).with_suffix("").parts): source
            for file, source in self._sources.items()
        }
        found, waiting = {}, [module]
        while waiting:
            name = waiting.pop()
            waiting += filter(None, [name.rpartition(".")[0]])
            file = name if name in files else f"{name}.__init__"
            if file in files and name not in found and name.partition(".")[0] != "rlpipe":
                found[name] = files[file]
                waiting += _imports(files[file], file.rpartition(".")[0])
        return [found[name] for name in sorted(found) if name != module]

    def _forget(self, folder: Path, edited: bool) -> None:
        stale = set()
        for name, module in list(sys.modules.items()):
            if "." in name or name in ("__main__", "rlpipe"):
                continue
            home = _home(getattr(module, "__spec__", None))
            is_replaced = home in self._not_installed and _home(_spec_in(folder, name))
            if edited if home == folder else home in self._added or is_replaced:
                stale.add(name)
        for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
            del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        ours = None if path or name == "rlpipe" else _spec_in(self._folder, name)
        is_hidden = _home(ours) and _home(PathFinder.find_spec(name)) in self._not_installed
        return ours if is_hidden else None


def _spec_in(folder: Path | None, name: str) -> ModuleSpec | None:
    return PathFinder.find_spec(name, [str(folder)])


def _home(spec: ModuleSpec | None) -> Path | None:
    """The entry of `sys.path` in which a top-level module or package lies."""
    if spec is None or not spec.has_location:
        return None
    return _folder_above(str(spec.origin), bool(spec.submodule_search_locations))


@lru_cache(maxsize=4096)  # It is asked about every module that is loaded, at each change of folder.
def _folder_above(file: str, is_package: bool) -> Path:
    return Path(file).resolve().parents[is_package]


_BESIDE = _Beside()
