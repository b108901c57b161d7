"""What the HTTP routes share: who may ask, how much, and how a request is refused."""

import hmac
import ipaddress
import os
import struct
from pathlib import Path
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
STRANGER = "stranger"
"""In a connection's state: whether it comes from another user of this machine."""
_SOCKETS = Path("/proc/net/tcp"), Path("/proc/net/tcp6")

Body = TypeVar("Body", bound=BaseModel)


def token_for(address: str) -> str | None:
    """The token that requests must bear. Only loopback may do without, and only on Linux."""
    if token := os.environ.get(TOKEN, "").strip():
        if len(token) < SHORTEST_TOKEN:
            raise InputError(f"{TOKEN} should have at least {SHORTEST_TOKEN} characters.")
        return token
    try:
        loopback = ipaddress.ip_address(address).is_loopback
    except ValueError:
        loopback = address == "localhost"
    if not (loopback and _SOCKETS[0].exists()):
        raise InputError(
            f"Other {'users' if loopback else 'machines'} could reach {address!r}, so it needs a "
            f"token. Set {TOKEN} to a secret of {SHORTEST_TOKEN} characters or more, and send it "
            "as `Authorization: Bearer ...`."
        )
    return None


def is_our_user(client: tuple[str, int] | None, server: tuple[str, int | None] | None) -> bool:
    """Whether this process's user owns the other end of a connection, as the kernel lists it."""
    if client is None or server is None:
        return False
    for table in filter(Path.exists, _SOCKETS):
        ends = " ".join(_listed(*end, mapped=table == _SOCKETS[1]) for end in (client, server))
        with table.open() as lines:
            for line in lines:
                if f": {ends} " in line:
                    uid, _, inode = line.split()[7:10]
                    return int(uid) == os.geteuid() and inode != "0"  # A closed one has no owner.
    return False


def _listed(address: str, port: int | None, mapped: bool) -> str:
    address = f"::ffff:{address}" if mapped and "." in address else address
    packed = ipaddress.ip_address(address).packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{port:04X}"


class Access:
    """Asks for the token. Without one it refuses other users of the machine, and web pages."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token and os.fsencode(token)
        self.has_token = bool(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "lifespan" or scope["path"] in OPEN_TO_ALL
        refusal = None if is_open else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if not self._token:
            if "origin" in headers:
                asker = "Origin: a request from a web page"
            elif scope.get("state", {}).get(STRANGER) and scope["path"] != "/metrics":
                asker = "Authorization: a request from another user than the service's"
            else:
                return None
            return JSONResponse({"error": f"{asker} needs a token. Set {TOKEN}."}, 403)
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
        field = ".".join(map(str, error["loc"])) or "body"
        raise wrong(field, f"{error['msg']}.", status) from None
