"""The champion against a plant's OPC UA server.

Every failure has one outcome: the heartbeat stops, and the plant's own controller takes over.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from filelock import FileLock, Timeout

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import CONTROL, HANDED_BACK, SHADOW, Tags
from rlpipe.errors import InputError
from rlpipe.serving.follower import Follower
from rlpipe.serving.health import Health
from rlpipe.serving.opcua import Scan, Session, WriteError, session_with
from rlpipe.serving.served import Served
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.unit import Step, Unit
from rlpipe.store.disk import cache_folder
from rlpipe.store.documents import digest_of

logger = logging.getLogger(__name__)

SCAN_SECONDS = 1.0
"""Between steps, the readings are checked and the heartbeat is written this often."""
_RECONNECT_SECONDS = 1.0
_SHORTEST_PAUSE = 0.002
_NO_CHAMPION = "there is no champion"


@contextmanager
def sole_writer(url: str, heartbeat: str | None) -> Iterator[None]:
    """Two connectors would take turns at the actuator, and each would keep the heartbeat going."""
    path = cache_folder() / "writers" / digest_of([url, heartbeat])[:32]
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise InputError(
                f"Another `rlpipe connect --write` has the heartbeat {heartbeat} at {url}. "
                "Stop it first, or leave out --write to run as a shadow."
            ) from None
        except OSError as error:  # A full disk must not stop control.
            logger.warning("Cannot check that no other connector writes: %s", error)
        yield


class Connector:
    def __init__(
        self, settings: ControlPipeline, follower: Follower, log: StepLog, write: bool
    ) -> None:
        assert settings.service.opcua is not None
        self._settings, self._opcua = settings, settings.service.opcua
        self._follower, self._write = follower, write
        self._unit = Unit(settings.name, log)
        self._plan: tuple[Served, Tags, Health] | None = None
        """For the last policy that could be used. It outlives a rollback to the baseline."""
        self._said = ""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._unit.reset()
        self._due: float | None = None
        self._beaten = self._stepped = -math.inf
        self._in_control = False
        self._plants_action: dict[str, Any] = {}

    async def run(self) -> None:
        """For ever. Only before the first connection does a wrong setting end it."""
        self._adopt(self._follower.current)
        connected = False
        while True:
            try:
                async with session_with(self._opcua) as session:
                    connected = True
                    logger.info("Connected to %s.", self._opcua.url)
                    while True:
                        await asyncio.sleep(await self._scan(session))
            except Exception as error:  # asyncua has many ways to say that the server is gone.
                if isinstance(error, InputError) and not connected:
                    raise
                cause = str(error).rstrip(".") or type(error).__name__
                self._say(f"No connection to {self._opcua.url} ({cause}). Trying again.", True)
            self._start_afresh()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _adopt(self, served: Served | None) -> None:
        if served is None or (self._plan and served is self._plan[0]):
            return
        if served.model.signature.images:
            raise InputError(f"{served} needs images, which are not read from OPC UA. Use `host`")
        tags = served.tags
        if lacking := [t for t in (*tags.readings, *tags.actions) if t not in self._opcua.nodes]:
            raise InputError(f"service.opcua.nodes has no node for {lacking}, which {served} needs")
        if spare := sorted(set(self._opcua.write) - set(tags.actions)):
            raise InputError(
                f"service.opcua.write names {spare}, and the actions are {tags.actions}"
            )
        if served.period is None:
            raise InputError("The log does not give the time between steps. Set service.period")
        health = self._plan[2] if self._plan else Health(self._settings)
        health.watch(tags, served.period)
        self._plan = served, tags, health

    async def _scan(self, session: Session) -> float:
        """Read, step if it is time, and beat if all is well. Returns the pause until the next."""
        served, fault = self._follower.current, None
        try:
            self._adopt(served)
        except InputError as error:
            served, fault = None, str(error)
        if self._plan is None:
            self._say(f"Waiting, as {fault or _NO_CHAMPION}.", fault is not None)
            return min(SCAN_SECONDS, self._settings.service.poll)
        last, tags, health = self._plan
        assert last.period is not None
        period, scan = last.period, await session.scan()
        now = scan.time if self._opcua.clock else time.monotonic()
        if now is None:
            self._stand_by("the plant's clock gives no time")
            return min(SCAN_SECONDS, period)
        readings, unwell = health.check(scan, now)
        fault = (fault or _NO_CHAMPION) if served is None else unwell
        try:
            if self._is_due(now, period):
                when = now if self._opcua.clock else time.time()
                step = Step(when, readings, SHADOW, served, "fallback", fault, {}, readings)
                await self._step(session, scan, tags, step)
            elif self._in_control and (fault or not scan.enabled):
                self._stand_by(fault)
            if self._in_control and now - self._beaten >= 0.45 * min(period, SCAN_SECONDS):
                await session.beat()
                self._beaten = now
        except WriteError as error:
            self._stand_by(str(error))
        assert self._due is not None
        if self._opcua.clock:  # It is asked several times a step, however fast it runs.
            waited = min(time.monotonic() - self._stepped, period)
            return min(max(waited / 8, _SHORTEST_PAUSE), SCAN_SECONDS)
        return max(0, self._due - time.monotonic()) % (period / math.ceil(period / SCAN_SECONDS))

    def _is_due(self, now: float, period: float) -> bool:
        late = math.inf if self._due is None else now - self._due
        if -1.5 * period < late < -0.01 * min(period, SCAN_SECONDS):
            return False
        if abs(late) > period / 2:  # A history must not reach across missed steps.
            self._unit.reset()
            self._plants_action, late = {}, 0
        self._due, self._beaten = now - late + period, -math.inf
        self._stepped = time.monotonic()
        return True

    async def _step(self, session: Session, scan: Scan, tags: Tags, step: Step) -> None:
        """`step` comes as a fallback, with the fault if there is one."""
        wanted = self._write and scan.enabled and step.served is not None
        step.mode = HANDED_BACK if wanted else SHADOW
        # The plant's controller has answered these readings already, so a shadow starts from
        # where the actuator stood before that.
        readings = {**step.readings, **({} if wanted else self._plants_action)}
        fault, self._plants_action = step.reason, {}
        if step.served and not fault:
            try:
                step.proposed, step.status, step.reason = self._unit.decide(step.served, readings)
            except InputError as error:
                fault = step.reason = str(error).rstrip(".")
        if wanted and step.status == "ok":
            await self._act(session, tags, step)
            return
        self._unit.record(tags, step)
        if fault:
            self._unit.forget()
        else:
            self._plants_action = {name: step.readings[name] for name in tags.actions}
        if wanted and not fault:
            self._stand_by("the policy falls back", step.reason)
        else:
            self._stand_by(fault)

    async def _act(self, session: Session, tags: Tags, step: Step) -> None:
        step.applied = {}  # It stays unknown if the write gets no answer.
        try:
            step.applied, step.mode = await session.write(step.proposed), CONTROL
        except WriteError as error:
            step.status, step.reason = "fallback", str(error)
            raise
        finally:
            self._unit.record(tags, step)
        self._in_control = True
        self._say(f"In control, with {step.served}.")

    def _stand_by(self, fault: str | None, detail: str | None = None) -> None:
        self._in_control = False
        if fault:
            self._say(f"The plant's own controller is in charge: {fault}.", True, detail)
        elif self._write:
            self._say("Watching until the plant's enable tag is on.")
        else:
            self._say("Watching as a shadow, which writes nothing.")

    def _say(self, state: str, warning: bool = False, detail: str | None = None) -> None:
        """Only when the state changes."""
        if state != self._said:
            level = logging.WARNING if warning else logging.INFO
            logger.log(level, "%s", f"{state} {detail}" if warning and detail else state)
        self._said = state
