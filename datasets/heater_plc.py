"""The simulated heater behind an OPC UA server on loopback, with the logic that a PLC would have.

Its PID is in charge, unless `enable` is on and the heartbeat has moved since the last step. Its
clock goes on by a minute as soon as a client has dealt with a step, so a day takes seconds.
"""

import asyncio
import logging
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

import heater
from asyncua import Server, ua
from asyncua.common.callback import CallbackType
from asyncua.sync import ThreadLoop

NAMESPACE = "urn:rlpipe:heater"
WATCHDOG_SECONDS = 3
READ = ("temp", "temp_sp", "ambient", "power")
TYPES = dict.fromkeys((*READ, "remote_power"), ua.VariantType.Double) | {
    "enable": ua.VariantType.Boolean,
    "heartbeat": ua.VariantType.UInt16,
    "clock": ua.VariantType.DateTime,
}


@dataclass(frozen=True)
class Step:
    remote: bool
    """The client's action was applied, and not the PID's."""
    power: float
    cost: float


class Plc:
    """It serves inside its `with` block, from a thread."""

    def __init__(self, seed: int, start: datetime, quiet: bool = False) -> None:
        logging.getLogger("asyncua").setLevel(logging.ERROR)
        self.plant, self.pid, self.time = heater.Plant(seed, quiet), heater.PID(), start
        self.server, self.loop = Server(), ThreadLoop()
        self.spoilt: dict[str, ua.DataValue] = {}
        """What to show in place of some readings, as a failed sensor would."""
        self.obeys = True
        """If not, its PID stays in charge whatever `enable` says, as in a wrongly wired loop."""
        self._nodes: dict[str, Any] = {}
        self._read = asyncio.Event()
        self._watched = self._remote = False
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.url = f"opc.tcp://127.0.0.1:{free.getsockname()[1]}"
        self.server.set_endpoint(self.url)  # The default would listen on every address.
        self.server.set_security_policy([ua.SecurityPolicyType.NoSecurity])

    @property
    def settings(self) -> dict[str, Any]:
        """For `service.opcua`."""
        node = {name: f"nsu={NAMESPACE};s={name}" for name in TYPES}
        return {
            "url": self.url,
            "nodes": {name: node[name] for name in READ},
            "write": {"power": node["remote_power"]},
            **{name: node[name] for name in ("enable", "heartbeat", "clock")},
        }

    def __enter__(self) -> Self:
        self.loop.start()
        self.loop.post(self.server.init())
        self.loop.post(self._build())
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        self.loop.stop()

    def start(self) -> None:
        self.loop.post(self.server.start())

    def stop(self) -> None:
        """The server alone. The plant goes on under its PID."""
        self.loop.post(self.server.stop())
        self._watched = False

    def get(self, name: str) -> Any:
        return self.server.read_attribute_value(self._nodes[name].nodeid).Value.Value

    def set(self, name: str, value: Any) -> None:
        self.loop.post(self._show({name: value}))

    def wait_for_client(self, seconds: float = 100) -> None:
        self.loop.post(asyncio.wait_for(self._client_is_done(), seconds))

    def run(self, steps: int) -> list[Step]:
        return [self.loop.post(self._step()) for _ in range(steps)]

    async def _build(self) -> None:
        index = await self.server.register_namespace(NAMESPACE)
        folder = await self.server.nodes.objects.add_object(index, "heater")
        first = {"remote_power": 0.0, "enable": False, "heartbeat": 0, "clock": self._stamp}
        for name, value in (self.plant.readings() | first).items():
            variant = ua.Variant(value, TYPES[name])
            self._nodes[name] = await folder.add_variable(ua.NodeId(name, index), name, variant)
        for name in ("remote_power", "heartbeat"):
            await self._nodes[name].set_writable()
        await self._show(self.plant.readings())
        self.server.subscribe_server_callback(CallbackType.PostRead, self._notice)

    @property
    def _stamp(self) -> datetime:
        return self.time.replace(tzinfo=UTC)

    def _notice(self, event: Any, dispatcher: Any) -> None:
        asked = {(each.NodeId, each.AttributeId) for each in event.request_params.NodesToRead}
        if (self._nodes["temp"].nodeid, ua.AttributeIds.Value) in asked:
            self._watched = True
            self._read.set()

    async def _client_is_done(self) -> None:
        for _ in range(2):  # A client that looks again has dealt with what it saw.
            self._read.clear()
            await self._read.wait()

    async def _show(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            shown = ua.DataValue(ua.Variant(value, TYPES[name]), SourceTimestamp=self._stamp)
            node = self._nodes[name].nodeid
            await self.server.write_attribute_value(node, self.spoilt.get(name, shown))

    async def _step(self) -> Step:
        self.time += heater.PERIOD
        before, beat = self.plant.readings(), self.get("heartbeat")
        own = self.pid(before)
        await self._show(before | ({} if self._remote else own) | {"clock": self._stamp})
        if self._watched:
            self._watched = False
            with suppress(TimeoutError):
                await asyncio.wait_for(self._client_is_done(), WATCHDOG_SECONDS)
        self._remote = self.obeys and self.get("enable") and self.get("heartbeat") != beat
        action = {"power": self.get("remote_power")} if self._remote else own
        await self._show(action)
        self.plant.step(action)
        return Step(self._remote, action["power"], heater.cost(before, self.plant.readings()))
