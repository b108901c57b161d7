"""Filling a template, and keeping the page in the store."""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpipe.report.charts import Plot
from rlpipe.store.store import Store
from rlpipe.text import change, number, percent

if TYPE_CHECKING:
    from jinja2 import Environment

FORMAT = 4
_SEAL = b"\n<!-- sha256 "


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(format=FORMAT, **values)


def kept(store: Store, pipeline: str, name: str, write: Callable[[], str]) -> Path:
    """The page of that name, which is written only if it is absent or damaged."""
    key = f"{pipeline}/reports/{name}.html"
    content = store.read(key) or b""
    if content != _sealed(content.rpartition(_SEAL)[0]):
        store.write(key, _sealed(write().encode(errors="replace")))
    return store.local(key)


def _sealed(page: bytes) -> bytes:
    return page + _SEAL + sha256(page).hexdigest().encode() + b" -->\n"


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("rlpipe.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "percent": percent, "change": change}
    environment.filters["count"] = "{:,}".format
    environment.globals["side_by_side"] = Plot.side_by_side
    return environment
