"""The loop of `rlpipe connect`.

Every failure has one outcome: the heartbeat stops, and the plant's own controller takes over.
"""

import asyncio
import logging
import math
import time
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import CONTROL, HANDED_BACK, NOT_APPLIED, PROBE, SHADOW
from rlpipe.errors import InputError
from rlpipe.serving.experiments.probe import Probe
from rlpipe.serving.experiments.trial import Trial
from rlpipe.serving.follower import Follower
from rlpipe.serving.guards.sensors import is_number
from rlpipe.serving.opcua.health import Health
from rlpipe.serving.opcua.heartbeat import Heartbeat, SecondWriterError
from rlpipe.serving.opcua.nodes import Nodes
from rlpipe.serving.opcua.session import Scan, Session, WriteError, session_with
from rlpipe.serving.opcua.uptake import Uptake
from rlpipe.serving.served import Served, Watched
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.unit import Order, Step, Unit
from rlpipe.store.disk import cache_folder

logger = logging.getLogger(__name__)

SCAN_SECONDS = 1.0
"""Between steps, the readings are checked and the heartbeat is written this often."""
_RECONNECT_SECONDS = 1.0
_SHORTEST_PAUSE = 0.002
_NO_CHAMPION = "there is no champion"


class Connector:
    def __init__(
        self, settings: ControlPipeline, follower: Follower, log: StepLog, write: bool
    ) -> None:
        assert settings.service.opcua is not None
        self._opcua, self._poll = settings.service.opcua, settings.service.poll
        self._follower, self._write = follower, write
        self._nodes = Nodes(self._opcua, log.folder or cache_folder())
        self._unit = Unit(self._opcua.unit or settings.name, log)
        self._health, self._heartbeat = Health(self._opcua.stale_after), Heartbeat()
        self._served: Watched | None = None
        """The last policy that could be used. It outlives a rollback to the baseline."""
        self._due: float | None = None
        self._beaten = self._stepped = -math.inf
        self._in_control = False
        self._written: Step | None = None
        """It is logged once the plant has had a period to show what it made of the action."""
        self._mode = CONTROL
        """Of that step, if the plant took the action."""
        self._uptake = Uptake()
        self._readings: dict[str, Any] = {}
        self._plants_action: dict[str, Any] = {}
        self._said = ""

    async def run(self) -> None:
        """For ever. Only before the first connection does a wrong setting end it."""
        self._adopt(self._wanted())
        connected = False
        while True:
            try:
                async with session_with(self._opcua, self._nodes) as session:
                    connected = True
                    logger.info("Connected to %s.", self._opcua.url)
                    while True:
                        await asyncio.sleep(await self._scan(session))
            except Exception as error:  # asyncua has many ways to say that the server is gone.
                if isinstance(error, SecondWriterError if connected else InputError):
                    raise
                cause = str(error).rstrip(".") or type(error).__name__
                self._say(f"No connection to {self._opcua.url} ({cause}). Trying again.", True)
            finally:
                self._log_written()
            self._in_control = False
            self._uptake.pause()
            self._heartbeat.lost_from_sight()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _wanted(self) -> Watched | None:
        """The champion, or with none the plant as a probe or a trial sees it."""
        experiment = self._follower.experiment
        running = experiment.watched if experiment and experiment.active else None
        return self._follower.current or running

    def _adopt(self, served: Watched | None) -> None:
        if served is None or served is self._served:
            return
        if served.signature.images:
            raise InputError(f"{served} needs images, which are not read from OPC UA. Use `host`")
        tags = served.tags
        if lacking := [t for t in (*tags.readings, *tags.actions) if t not in self._opcua.nodes]:
            raise InputError(f"service.opcua.nodes has no node for {lacking}, which {served} needs")
        needed = served.signature.derived.ahead if isinstance(served, Served) else ()
        if lacking := [each.column for each in needed if each.column not in self._opcua.ahead]:
            raise InputError(f"service.opcua.ahead has no node for {lacking}, which {served} needs")
        if spare := sorted(set(self._opcua.write) - set(tags.actions)):
            raise InputError(
                f"service.opcua.write names {spare}, and the actions are {tags.actions}"
            )
        if self._opcua.own and set(self._opcua.own) != set(tags.actions):
            raise InputError(f"service.opcua.own should have a node for each of {tags.actions}")
        if served.period is None:
            raise InputError("The log does not give the time between steps. Set service.period")
        self._served = served

    async def _scan(self, session: Session) -> float:
        """Read, step if it is time, and beat if all is well. Returns the pause until the next."""
        served, fault = self._wanted(), None
        try:
            self._adopt(served)
        except InputError as error:
            served, fault = None, str(error)
        if self._served is None:
            self._say(f"Waiting, as {fault or _NO_CHAMPION}.", fault is not None)
            return min(SCAN_SECONDS, self._poll)
        assert self._served.period is not None
        period, scan = self._served.period, await session.scan()
        now = scan.time if self._opcua.clock else time.monotonic()
        if now is None:
            self._stand_by("the plant's clock gives no time")
            return min(SCAN_SECONDS, period)
        if self._write:
            self._heartbeat.watch(scan.heartbeat, now)
        readings, unwell = self._health.check(self._served, scan, now)
        fault = (fault or _NO_CHAMPION) if served is None else unwell
        try:
            if self._is_due(now, period, readings):
                when = now if self._opcua.clock else time.time()
                step = Step(when, readings, SHADOW, served, "fallback", fault, {}, readings)
                await self._step(session, step, scan, now, self._may_write(scan, now, period))
            elif self._in_control:
                self._readings = readings
                if (fault := fault or self._unit.unfit(self._served, readings)) or not scan.enabled:
                    self._stand_by(fault)
            if self._in_control and now - self._beaten >= 0.45 * min(period, SCAN_SECONDS):
                await self._heartbeat.beat(session)
                self._beaten = now
        except WriteError as error:
            self._stand_by(str(error))
        assert self._due is not None
        if self._opcua.clock:  # It is asked several times a step, however fast it runs.
            waited = min(time.monotonic() - self._stepped, period)
            return min(max(waited / 8, _SHORTEST_PAUSE), SCAN_SECONDS)
        return max(0, self._due - time.monotonic()) % (period / math.ceil(period / SCAN_SECONDS))

    def _is_due(self, now: float, period: float, readings: dict[str, Any]) -> bool:
        """The pace outlasts a lost connection."""
        late = math.inf if self._due is None else now - self._due
        if -1.5 * period < late < -0.01 * min(period, SCAN_SECONDS):
            return False
        missed = abs(late) > period / 2
        self._readings = self._readings if missed else readings
        self._log_written()
        if missed:  # A history must not reach across missed steps.
            self._unit.reset()
            self._plants_action, late = {}, 0
        self._due, self._beaten = now - late + period, -math.inf
        self._stepped = time.monotonic()
        return True

    def _may_write(self, scan: Scan, now: float, period: float) -> bool:
        """Not within a period of another connector's last step, or the last before a restart."""
        # On a simulator's clock, another's beat shows only after the step.
        quiet = max(3 * SCAN_SECONDS, period * (1.5 if self._opcua.clock else 0.99))
        since = self._heartbeat.quiet_since
        return scan.enabled and since is not None and abs(now - since) >= quiet

    async def _step(
        self, session: Session, step: Step, scan: Scan, now: float, may_write: bool
    ) -> None:
        """`step` comes as a fallback, with the fault if there is one."""
        assert self._served is not None
        wanted = may_write = may_write and step.served is not None
        own = {name: step.readings[f"own.{name}"] for name in self._opcua.own}
        if (experiment := self._follower.experiment) and may_write:
            wanted = self._join(experiment, step, all(map(is_number, own.values())))
        tags, step.mode = (step.served or self._served).tags, HANDED_BACK if wanted else SHADOW
        # The plant's controller has answered these readings already, so a shadow starts from
        # where the actuator stood before that.
        readings = {**step.readings, **({} if wanted else self._plants_action)}
        fault, self._plants_action = step.reason, {}
        ahead: dict[str, list[Any]] = {}
        if isinstance(step.served, Served) and not fault:
            ahead, fault = self._health.coming(step.served, scan, now)
            step.reason = fault
        if step.served and not fault:
            try:
                answer = self._unit.decide(step.served, readings, None, ahead, step.when)
                step.proposed, step.status, step.reason = answer
            except InputError as error:
                fault = step.reason = str(error).rstrip(".")
        known = own if all(map(is_number, own.values())) else None
        if may_write and (order := self._unit.order(step, known)).action:
            await self._act(session, step, order)
            return
        self._unit.record(tags, step)
        self._uptake.pause()
        if fault:
            self._unit.forget()
        else:
            self._plants_action = {name: step.readings[name] for name in tags.actions}
        if wanted and not fault:
            self._stand_by("the policy falls back", step.reason)
        elif step.experiment and not fault:
            self._in_control = False
            self._say(_taking_part(step))
        else:
            self._stand_by(fault)

    def _join(self, experiment: Probe | Trial, step: Step, own_is_known: bool) -> bool:
        """Make the step part of it. Returns whether a policy is then meant to act."""
        champion = step.served if isinstance(step.served, Served) else None
        if own_is_known and experiment.join(self._unit.name, step.when):
            step.experiment = experiment
            step.served = experiment.served_for(self._unit.name, champion)
            if isinstance(experiment, Trial) and experiment.has_candidate(self._unit.name):
                return True
        return champion is not None

    async def _act(self, session: Session, step: Step, order: Order) -> None:
        assert order.action is not None
        step.applied, step.mode = {}, HANDED_BACK  # So it stays if the write gets no answer.
        self._written, self._readings = step, {}
        self._mode = PROBE if order.mode == "probe" else CONTROL
        try:
            step.applied = await session.write_action(order.action)
        except WriteError as error:
            step.status, step.reason = "fallback", str(error)
            raise
        self._in_control = True
        if self._uptake.lacking:
            self._say(f"The actuator does not go where {step.served} sends it.", True)
        else:
            self._say(_taking_part(step) if step.experiment else f"In control, with {step.served}.")

    def _log_written(self) -> None:
        step, self._written = self._written, None
        if step is None or step.served is None:
            return
        if step.applied and self._uptake.shown(step, self._readings):
            step.mode = self._mode
        elif step.applied:
            step.applied, step.status, step.reason = {}, "fallback", NOT_APPLIED
        self._unit.record(step.served.tags, step)

    def _stand_by(self, fault: str | None, detail: str | None = None) -> None:
        self._in_control = False
        if fault:
            self._say(
                f"The plant's own controller is in charge: {fault.rstrip('.')}.", True, detail
            )
        elif self._write:
            self._say("Watching until the enable tag is on, and the heartbeat is seen to be free.")
        else:
            self._say("Watching as a shadow, which writes nothing.")

    def _say(self, state: str, warning: bool = False, detail: str | None = None) -> None:
        """Only when the state changes."""
        if state != self._said:
            level = logging.WARNING if warning else logging.INFO
            logger.log(level, "%s", f"{state} {detail}" if warning and detail else state)
        self._said = state


def _taking_part(step: Step) -> str:
    assert step.experiment is not None
    return f"Carrying out {step.experiment.record.kind} {step.experiment.record.number}."
