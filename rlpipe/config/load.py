"""Reading a pipeline file, with every mistake in it named before any work starts."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlpipe.config import overrides as overriding
from rlpipe.config import schema
from rlpipe.config.base import is_url
from rlpipe.config.document import MAX_BYTES, Document, KeyPath, decode, parse
from rlpipe.config.explain import explain, path_of
from rlpipe.config.pipeline import KINDS, PipelineSettings, pipeline_class
from rlpipe.errors import InputError, StoreError, install_hint

logger = logging.getLogger(__name__)


Pipeline = str | os.PathLike[str] | Mapping[str, Any]


def load_pipeline(path: Pipeline, overrides: Sequence[str] = ()) -> PipelineSettings:
    """The settings in a file, at an fsspec URL or in a dict, with `dotted.key=value` overrides."""
    if isinstance(overrides, str):
        raise InputError(f'`overrides` should be a list, as in ["{overrides}"].')
    if isinstance(path, Mapping):
        name, folder = "The pipeline", str(Path.cwd())
        document = parse(json.dumps(path, ensure_ascii=False, default=_plain), name, place="dict")
    else:
        location = locate(path)
        name = re.sub(r"(?<=://)[^/]*@|\?.*", "", location) if is_url(location) else location
        folder = location.rsplit("/", 1)[0] if is_url(location) else str(Path(location).parent)
        document = parse(decode(_read(location, name), name), name)
    if not isinstance(document.value, dict):
        raise InputError(
            f"{name} is not a pipeline file: that is YAML with at least `name` and `data`. "
            "`rlpipe init DIR` writes one."
        )
    for override in overrides:
        overriding.apply(document, override)
    _fill_empty_sections(document)
    return _checked(document, name, folder)


def _plain(value: Any) -> Any:
    """Paths, NumPy's numbers and other mappings, as a file would have them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(f"A pipeline holds plain values, not {value!r}. Name code as `module:name`.")


def locate(path: str | os.PathLike[str]) -> str:
    """The pipeline file's absolute path or URL. A folder stands for its pipeline.yaml."""
    location = os.fspath(path).removeprefix("file://")
    if is_url(location):
        return location
    file = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 - `~typo` must not raise
    return str(file / "pipeline.yaml" if os.path.isdir(file) else file)  # noqa: PTH112


def _read(location: str, name: str) -> bytes:
    try:
        if is_url(location):
            return _fetch(location, name)
        with Path(location).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise InputError(
            f"There is no pipeline file at {name}. `rlpipe init DIR` writes one."
        ) from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"The pipeline file {name} cannot be read: {cause}.") from None


def _fetch(url: str, name: str) -> bytes:
    import fsspec

    try:
        with fsspec.open(url, "rb", skip_instance_cache=True) as file:
            return bytes(file.read(MAX_BYTES + 1))
    except ImportError as error:
        raise InputError(f"{name} cannot be read: {error}. For S3: {install_hint('s3')}") from None
    except FileNotFoundError:
        raise
    except Exception as error:  # Each file system has exceptions of its own.
        # Its text may quote the URL, with the credentials that `name` leaves out.
        cause = error if name == url else type(error).__name__
        kind = InputError if isinstance(error, PermissionError | ValueError) else StoreError
        raise kind(f"The pipeline file {name} could not be fetched: {cause}") from None


def _class_of(document: Document) -> type[PipelineSettings]:
    """Any class refuses a wrong `kind`."""
    kind = document.value.get("kind")
    return pipeline_class(kind if kind in KINDS else "control")


def _fill_empty_sections(document: Document) -> None:
    """A heading whose lines are all commented out means the defaults, unless null is a choice."""
    for key, value in document.value.items():
        types = schema.types_at(_class_of(document), (key,))
        if value is not None or not schema.sections_among(types):
            continue
        origin = document.origins.get((key,))
        if type(None) not in types:
            document.value[key] = {}
        elif origin and origin.typed == "" and key in ("pretrain", "finetune"):
            logger.warning(
                "`%s:` is empty, which skips the stage. Write `{}` for its defaults, "
                "or `null` to skip it without this warning.",
                key,
            )


def _checked(document: Document, name: str, folder: str) -> PipelineSettings:
    """Errors call the document `name`, and its relative paths start at `folder`."""
    root = _class_of(document)
    while True:
        try:
            return root.model_validate(document.value, context={"folder": folder})
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        # Under a wrong kind, keys that are right would be called unknown.
        errors = [error for error in errors if error["loc"] == ("kind",)] or errors
        paths = {path_of(e, document.value) for e in errors if e["type"] == "string_type"}
        if not [path for path in paths if _take_as_typed(document, path)]:
            lines = "".join(f"\n  {line}" for line in explain(errors, document, root))
            raise InputError(f"{name} cannot be used:{lines}")


def _take_as_typed(document: Document, path: KeyPath) -> bool:
    """Where only text will do, `name: 1.10` is the text 1.10 and a column `on` is not true."""
    origin = document.origins.get(path)
    types = schema.types_at(_class_of(document), path)
    if origin is None or origin.typed is None or int in types or float in types:
        return False
    holder: Any = document.value
    for part in path[:-1]:
        holder = holder[part]
    if not isinstance(holder[path[-1]], int | float):
        return False
    holder[path[-1]] = origin.typed
    return True
