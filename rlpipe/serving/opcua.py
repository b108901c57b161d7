"""A session with an OPC UA server: all tags in one read, and writes in each node's own type."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from asyncua import Client, Node, ua
from asyncua.crypto import security_policies, uacrypto
from asyncua.ua.uaerrors import UaError
from cryptography import x509

from rlpipe.config.service import OpcUaSettings, SecuritySettings
from rlpipe.errors import InputError, RlpipeError

logger = logging.getLogger(__name__)

USER, PASSWORD = "RLPIPE_OPCUA_USER", "RLPIPE_OPCUA_PASSWORD"
KEY_PASSWORD = "RLPIPE_OPCUA_KEY_PASSWORD"
_ANSWER_SECONDS = 4
_SESSION_MILLISECONDS = 30_000  # A PLC has few sessions, and a killed client's stays this long.
_REFUSALS = ("BadUserAccessDenied", "BadIdentityToken", "BadCertificate", "BadSecurity")
_BEATS = {ua.VariantType.Boolean: 2, ua.VariantType.SByte: 2**7, ua.VariantType.Byte: 2**8}
_MOST_BEATS = 2**15


class WriteError(RlpipeError):
    """The server did not take a value."""


@dataclass(frozen=True)
class Value:
    value: Any
    """None unless the quality is good."""
    quality: str
    stamp: float | None
    """When its source last gave it, by the server's clock."""


@dataclass(frozen=True)
class Scan:
    tags: dict[str, Value]
    enabled: bool
    time: float | None
    """By the plant's clock if one is named, and else by the server's."""


class Session:
    def __init__(self, client: Client, settings: OpcUaSettings, namespaces: list[str]) -> None:
        self._client, self._namespaces = client, namespaces
        self._tags = list(settings.nodes)
        clock = settings.clock or f"i={ua.ObjectIds.Server_ServerStatus_CurrentTime}"
        read = {f"nodes.{tag}": node for tag, node in settings.nodes.items()} | {"clock": clock}
        read |= {"enable": settings.enable} if settings.enable else {}
        written = {f"write.{tag}": node for tag, node in settings.write.items()}
        written |= {"heartbeat": settings.heartbeat} if settings.heartbeat else {}
        self._nodes = {name: self._node(name, text) for name, text in (read | written).items()}
        self._read = [self._nodes[name] for name in read]
        self._types: dict[str, ua.VariantType] = {}
        self._beat: int | None = None

    def _node(self, setting: str, text: str) -> Node:
        node = node_id(setting, text)
        if uri := getattr(node, "NamespaceUri", None):
            if uri not in self._namespaces:
                raise InputError(f"service.opcua.{setting}: the server has no namespace {uri!r}.")
            node = ua.NodeId(node.Identifier, ua.Int16(self._namespaces.index(uri)))
        return self._client.get_node(node)

    async def check_nodes(self) -> None:
        types = await self._client.read_attributes(self._nodes.values(), ua.AttributeIds.DataType)
        for (setting, node), found in zip(self._nodes.items(), types, strict=True):
            if (value := _value(found)).value is None:
                raise InputError(
                    f"service.opcua.{setting}: the server has no variable "
                    f"{node.nodeid.to_string()} ({value.quality})."
                )

    async def scan(self) -> Scan:
        values = list(map(_value, await self._client.read_attributes(self._read)))
        clock, *enable = (each.value for each in values[len(self._tags) :])
        time = clock.timestamp() if isinstance(clock, datetime) else clock
        return Scan(
            tags=dict(zip(self._tags, values, strict=False)),
            enabled=enable == [True],
            time=time if isinstance(time, int | float) and math.isfinite(time) else None,
        )

    async def write(self, action: Mapping[str, float]) -> dict[str, float]:
        """What was written, which a node for whole numbers takes rounded."""
        values = {}
        for tag, value in action.items():
            values[f"write.{tag}" if f"write.{tag}" in self._nodes else f"nodes.{tag}"] = value
        return dict(zip(action, await self._write(values), strict=True))

    async def beat(self) -> None:
        if self._beat is None:
            found = (await self._client.read_attributes([self._nodes["heartbeat"]]))[0]
            last = _value(found).value
            self._beat = int(last) if isinstance(last, int | float) and math.isfinite(last) else 0
        self._beat = (self._beat + 1) % _BEATS.get(await self._type("heartbeat"), _MOST_BEATS)
        await self._write({"heartbeat": self._beat})

    async def _type(self, setting: str) -> ua.VariantType:
        if setting not in self._types:
            self._types[setting] = await self._nodes[setting].read_data_type_as_variant_type()
        return self._types[setting]

    async def _write(self, values: Mapping[str, float]) -> list[float]:
        variants = [_variant(value, await self._type(name)) for name, value in values.items()]
        # With no timestamps, since many servers refuse a write that has them.
        results = await self._client.uaclient.write_attributes(
            [self._nodes[name].nodeid for name in values], list(map(ua.DataValue, variants))
        )
        for name, result in zip(values, results, strict=True):
            if not result.is_good():
                raise WriteError(
                    f"the server refuses to write service.opcua.{name} ({result.name})"
                )
        return [variant.Value for variant in variants]


def _variant(value: float, kind: ua.VariantType) -> ua.Variant:
    if kind == ua.VariantType.Boolean:
        return ua.Variant(value >= 0.5, kind)
    if "Int" in kind.name or "Byte" in kind.name:
        return ua.Variant(round(value), kind)
    return ua.Variant(float(value), kind if kind == ua.VariantType.Float else ua.VariantType.Double)


def _value(data: ua.DataValue) -> Value:
    status, stamp = data.StatusCode or ua.StatusCode(), data.SourceTimestamp or data.ServerTimestamp
    value = data.Value.Value if data.Value and status.is_good() else None
    return Value(value, status.name, stamp.timestamp() if stamp else None)


def node_id(setting: str, text: str) -> ua.NodeId:
    try:
        return ua.NodeId.from_string(text)
    except UaError:
        raise InputError(
            f"service.opcua.{setting}: {text!r} is no node, such as ns=2;s=TT101 or ns=3;i=7."
        ) from None


async def client_for(settings: OpcUaSettings) -> Client:
    """Not yet connected."""
    client = Client(settings.url, timeout=_ANSWER_SECONDS, watchdog_intervall=_ANSWER_SECONDS)
    client.name = client.description = "rlpipe"
    client.session_timeout = _SESSION_MILLISECONDS
    if user := os.environ.get(USER):
        client.set_user(user)
        client.set_password(os.environ.get(PASSWORD, ""))
    if settings.security:
        await _secure(client, settings.security)
    return client


async def _secure(client: Client, security: SecuritySettings) -> None:
    own, key, server = (
        _file(security, name) for name in ("certificate", "private_key", "server_certificate")
    )
    key.password = os.environ.get(KEY_PASSWORD) or None
    policy = getattr(security_policies, f"SecurityPolicy{security.policy}")
    try:
        certificate = await uacrypto.load_certificate(own.path_or_content, own.extension)
        # A server expects the client to call itself what its certificate does.
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        client.application_uri = names.get_values_for_type(x509.UniformResourceIdentifier)[0]
        await client.set_security(
            policy, own, key, server_certificate=server, mode=ua.MessageSecurityMode[security.mode]
        )
    except (x509.ExtensionNotFound, IndexError):
        raise InputError(
            "service.opcua.security.certificate needs a URI among its alternative names."
        ) from None
    except (ValueError, TypeError) as error:
        raise InputError(
            f"service.opcua.security: a certificate or the key cannot be read ({error}). "
            f"An encrypted key needs {KEY_PASSWORD}."
        ) from None


def _file(security: SecuritySettings, setting: str) -> uacrypto.CertProperties:
    path = Path(security.resolve(getattr(security, setting)))
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"service.opcua.security.{setting}: cannot read {path}: {error.strerror}."
        ) from None
    return uacrypto.CertProperties(content, "pem" if b"-----BEGIN" in content else "der")


@asynccontextmanager
async def session_with(settings: OpcUaSettings) -> AsyncIterator[Session]:
    """Raises `InputError` for what another try would not change."""
    client = await client_for(settings)
    try:
        try:
            await client.connect()
        except UaError as error:
            if not (type(error).__name__.startswith(_REFUSALS) or "No matching" in str(error)):
                raise
            raise InputError(
                f"{settings.url} refuses this client: {error} Check service.opcua.security, "
                f"{USER} and {PASSWORD}."
            ) from None
        session = Session(client, settings, await client.get_namespace_array())
        await session.check_nodes()
        yield session
    finally:
        with suppress(Exception):
            await asyncio.wait_for(client.disconnect(), _ANSWER_SECONDS)
        client.disconnect_socket()
