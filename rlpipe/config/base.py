"""What every section of a pipeline file shares."""

import posixpath
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr


def _not_a_flag(value: object) -> object:
    # pydantic would read `steps: true` as 1.
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


Integer = Annotated[int, BeforeValidator(_not_a_flag)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Count = Annotated[Integer, Field(ge=0)]
PositiveCount = Annotated[Integer, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
CodeName = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
Fraction = Annotated[Number, Field(ge=0, le=1)]


def defaults() -> Any:
    """A section that was left out. An instance would build a validator of its own at import."""
    return Field(default={}, validate_default=True)


def is_url(location: str) -> bool:
    return "://" in location


class Settings(BaseModel):
    """A section of the pipeline file. The text under each field is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        defer_build=True,
    )
    _folder: str = PrivateAttr(default=".")

    def model_post_init(self, context: Any) -> None:
        if context:
            self._folder = context["folder"]

    def resolve(self, location: str) -> str:
        """An absolute path or URL. A relative one starts at the pipeline file's folder."""
        if is_url(location):
            return location
        path = Path(location).expanduser()
        if is_url(self._folder) and not path.is_absolute():
            scheme, folder = self._folder.split("://", 1)
            return f"{scheme}://{posixpath.normpath(posixpath.join(folder, location))}"
        return str((Path(self._folder) / path).absolute())

    def changed(self, **fields: Any) -> Self:
        """A copy. The new values are not checked."""
        return self.model_copy(update=fields)

    def as_json(self, *without: str) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set(without))
