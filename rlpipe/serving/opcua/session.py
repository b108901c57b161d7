"""A session with an OPC UA server: all tags in one read, and writes in each node's own type."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from asyncua import Client, ua

from rlpipe.config.service import OpcUaSettings
from rlpipe.errors import InputError, RlpipeError
from rlpipe.serving.opcua.nodes import Nodes
from rlpipe.serving.opcua.security import ANSWER_SECONDS, client_for, refusal

_Type = ua.VariantType
_WHOLE = {kind: np.iinfo(kind.name.lower()) for kind in _Type if "Int" in kind.name} | {
    _Type.SByte: np.iinfo(np.int8),
    _Type.Byte: np.iinfo(np.uint8),
}
_FOR_ABSTRACT: dict[object, _Type] = {
    ua.ObjectIds.Integer: _Type.Int32,
    ua.ObjectIds.UInteger: _Type.UInt32,
}


class WriteError(RlpipeError):
    """The server did not take a value."""


class Value(NamedTuple):
    value: Any
    """None unless the quality is good."""
    quality: str
    stamp: float | None
    """When its source last gave it, by the server's clock."""

    @classmethod
    def of(cls, data: ua.DataValue) -> "Value":
        status = data.StatusCode or ua.StatusCode()
        stamp = data.SourceTimestamp or data.ServerTimestamp
        value = data.Value.Value if data.Value and status.is_good() else None
        return cls(value, status.name, stamp.timestamp() if stamp else None)

    @property
    def number(self) -> float | None:
        value = self.value.timestamp() if isinstance(self.value, datetime) else self.value
        return value if isinstance(value, int | float) and math.isfinite(value) else None


class Scan(NamedTuple):
    tags: dict[str, Value]
    enabled: bool
    heartbeat: float | None
    time: float | None
    """By the plant's clock if one is named, and else by the server's."""
    ahead: dict[str, Value] = {}


class Session:
    def __init__(self, client: Client, nodes: dict[str, ua.NodeId]) -> None:
        self._client = client
        self._nodes = {setting: client.get_node(node) for setting, node in nodes.items()}
        self._read = {s: node for s, node in self._nodes.items() if not s.startswith("write.")}
        self._types: dict[str, ua.VariantType] = {}

    async def check_nodes(self) -> None:
        types = await self._client.read_attributes(self._nodes.values(), ua.AttributeIds.DataType)
        for (setting, node), found in zip(self._nodes.items(), map(Value.of, types), strict=True):
            if found.value is None:
                raise InputError(
                    f"service.opcua.{setting}: the server has no variable "
                    f"{node.nodeid.to_string()} ({found.quality})."
                )

    async def scan(self) -> Scan:
        found = await self._client.read_attributes(self._read.values())
        values = dict(zip(self._read, map(Value.of, found), strict=True))
        enable, heartbeat, clock = (
            values.pop(name).number if name in values else None
            for name in ("enable", "heartbeat", "clock")
        )
        arrays = [setting for setting in values if setting.startswith("ahead.")]
        ahead = {setting.removeprefix("ahead."): values.pop(setting) for setting in arrays}
        tags = {setting.removeprefix("nodes."): value for setting, value in values.items()}
        return Scan(tags, enable == 1, heartbeat, clock, ahead)

    async def write_action(self, action: Mapping[str, float]) -> dict[str, float]:
        """What was written, which a node for whole numbers takes rounded."""
        settings = [f"{'write' if f'write.{t}' in self._nodes else 'nodes'}.{t}" for t in action]
        written = await self.write(dict(zip(settings, action.values(), strict=True)))
        return dict(zip(action, written, strict=True))

    async def write(self, values: Mapping[str, float]) -> list[float]:
        variants = [await self._variant(setting, value) for setting, value in values.items()]
        # The value alone, since many servers refuse a write that has a status or a timestamp.
        results = await self._client.uaclient.write_attributes(
            [self._nodes[setting].nodeid for setting in values],
            [ua.DataValue(variant, None) for variant in variants],
        )
        for setting, result in zip(values, results, strict=True):
            if not result.is_good():
                raise WriteError(
                    f"the server refuses to write service.opcua.{setting} ({result.name})"
                )
        return [variant.Value for variant in variants]

    async def largest(self, setting: str) -> float:
        """The largest number that the node holds."""
        kind = await self._type(setting)
        return 1 if kind == _Type.Boolean else _WHOLE[kind].max if kind in _WHOLE else math.inf

    async def _variant(self, setting: str, value: float) -> ua.Variant:
        kind = await self._type(setting)
        if kind == _Type.Boolean:
            return ua.Variant(value >= 0.5, kind)
        if kind in (_Type.Float, _Type.Double):
            return ua.Variant(float(value), kind)
        if kind in _WHOLE and _WHOLE[kind].min <= round(value) <= _WHOLE[kind].max:
            return ua.Variant(round(value), kind)
        raise WriteError(f"service.opcua.{setting} is a {kind.name}, which cannot hold the value")

    async def _type(self, setting: str) -> ua.VariantType:
        if setting not in self._types:
            node = self._nodes[setting]
            kind = await node.read_data_type_as_variant_type()
            # An abstract type, such as Integer. Its value has a real one.
            if kind == _Type.Variant:
                held = (await node.read_data_value(raise_on_bad_status=False)).Value
                kind = _FOR_ABSTRACT.get((await node.read_data_type()).Identifier, _Type.Double)
                kind = kind if held is None or held.Value is None else held.VariantType
            self._types[setting] = kind
        return self._types[setting]


@asynccontextmanager
async def session_with(settings: OpcUaSettings, nodes: Nodes) -> AsyncIterator[Session]:
    """Raises `InputError` for what another try would not change."""
    client = await client_for(settings)
    try:
        try:
            await client.connect()
        except (ua.UaError, OSError) as error:
            if cause := await refusal(client, error):
                raise InputError(f"{settings.url} refuses this client: {cause}.") from None
            raise
        found = nodes.among(namespaces := await client.get_namespace_array())
        session = Session(client, found)
        await session.check_nodes()
        nodes.keep(found, namespaces)
        yield session
    finally:
        with suppress(Exception):
            await asyncio.wait_for(client.disconnect(), ANSWER_SECONDS)
        client.disconnect_socket()
