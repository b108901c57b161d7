"""Keeping credentials out of what is stored and shown."""

import os
import re
from typing import Any

HIDDEN = "***"
_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "PREFECT_API_KEY",
    "PREFECT_API_AUTH_STRING",
)
_SHORTEST_SECRET = 8  # replacing anything shorter would garble ordinary words
_URL_USER = re.compile(r"(?<=://)(?:[^\s/]+|[^\s/@:]+:(?!\d+/)[^\s@]*)@")
_URL_QUERY = re.compile(r"(://[^\s?]*\?)[^\s=]*=[^\s'\"]*")
_SECRET_NAME = re.compile(
    r"(passw(or)?d|secret|token|credentials?|authorization|(api|access|secret|private)[_-]?key)$",
    re.IGNORECASE,
)


def redact(value: Any) -> Any:
    """A copy of a string or a JSON value without passwords, keys and URLs' signatures."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and _SECRET_NAME.search(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    if not isinstance(value, str):
        return value
    for name in _VARIABLES:
        if len(secret := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            value = value.replace(secret, HIDDEN)
    return _URL_QUERY.sub(rf"\1{HIDDEN}", _URL_USER.sub(f"{HIDDEN}@", value))
