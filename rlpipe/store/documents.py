"""JSON documents that carry their format's version and their own checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from rlpipe.errors import StoreError


class DamagedError(StoreError):
    """A stored thing is truncated or altered, or a part of it is missing."""


class NewerFormatError(StoreError):
    """A later version of rlpipe wrote it. It must be neither used nor replaced."""


class Document(BaseModel, ser_json_inf_nan="constants"):
    """A subclass's default for `format` is the version that it writes, and the newest it reads."""

    format: int = 1


AnyDocument = TypeVar("AnyDocument", bound=Document)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_newer(found: int, known: int, what: str) -> None:
    if found > known:
        raise NewerFormatError(
            f"{what} has format {found}, which is newer than this rlpipe reads "
            f"(up to {known}). Upgrade rlpipe."
        )


def encode(document: Document, indent: int | None = 1) -> bytes:
    body = document.model_dump(mode="json")
    return json.dumps({**body, "checksum": digest_of(body)}, indent=indent).encode() + b"\n"


def decode(model: type[AnyDocument], content: bytes, where: str) -> AnyDocument:
    """The document in `content`. Errors call it `where`."""
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        raise DamagedError(f"{where} is damaged: it is cut short or is not JSON.") from None
    if not isinstance(body, dict) or not isinstance(body.get("format"), int):
        raise DamagedError(f"{where} is damaged: it has no format version.")
    # Before the checksum, which a later format may compute differently.
    refuse_newer(body["format"], model.model_fields["format"].default, where)
    if body.pop("checksum", None) != digest_of(body):
        raise DamagedError(f"{where} is damaged: it does not match its checksum.")
    try:
        return model.model_validate(body)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise DamagedError(f"{where} is damaged: `{field}` is missing or wrong.") from None
