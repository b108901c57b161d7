"""What the HTTP routes share: who may ask, how much, and how a request is refused."""

import hmac
import ipaddress
import os
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from rlpipe.errors import InputError

TOKEN = "RLPIPE_TOKEN"
SHORTEST_TOKEN = 16
MOST_BYTES = 2**20
OPEN_TO_ALL = ("/health", "/v2/health/live", "/v2/health/ready")

Body = TypeVar("Body", bound=BaseModel)


def token_for(address: str) -> str | None:
    """The token that requests must bear. Only a loopback address may do without one."""
    if token := os.environ.get(TOKEN, "").strip():
        if len(token) < SHORTEST_TOKEN:
            raise InputError(f"{TOKEN} should have at least {SHORTEST_TOKEN} characters.")
        return token
    try:
        loopback = ipaddress.ip_address(address).is_loopback
    except ValueError:
        loopback = address == "localhost"
    if not loopback:
        raise InputError(
            f"Other machines could reach {address!r}, so it needs a token. Set {TOKEN} to a secret "
            f"of {SHORTEST_TOKEN} characters or more, and send it as `Authorization: Bearer ...`."
        )
    return None


class Guard:
    """Asks for the token. Without one it refuses web pages, since any page can reach loopback."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token and os.fsencode(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in OPEN_TO_ALL
        refusal = None if is_open else self._refusal(Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        if not self._token:
            error = f"Origin: a request from a web page needs a token. Set {TOKEN}."
            return JSONResponse({"error": error}, 403) if "origin" in headers else None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), self._token):
            return None
        error = "Authorization: the bearer token is missing or wrong."
        return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})


def wrong(field: str, why: str, status: int = 422) -> HTTPException:
    return HTTPException(status, f"{field[:200]}: {why}")


async def body_of(request: Request) -> bytes:
    too_large = wrong("body", f"is larger than the limit of {MOST_BYTES:,} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                raise too_large
    except ClientDisconnect:
        raise wrong("body", "is cut short.", 400) from None
    return bytes(body)


def parsed(model: type[Body], body: bytes, status: int = 422) -> Body:
    try:
        return model.model_validate_json(body)
    except ValidationError as failure:
        error = failure.errors(include_url=False, include_input=False)[0]
        raise wrong(
            ".".join(map(str, error["loc"])) or "body", f"{error['msg']}.", status
        ) from None
