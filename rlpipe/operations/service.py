"""Acting on the service's record: a champion that is shown to be worse puts promotions on hold."""

import logging

from pydantic import BaseModel

from rlpipe.config.control import ControlPipeline
from rlpipe.report.page import render
from rlpipe.serving.experiments.measurement import TrialResult
from rlpipe.serving.guards.hand_backs import HandBacks
from rlpipe.serving.record import Performance, ProbeRecord, Verdict
from rlpipe.serving.review import service_record
from rlpipe.stages.base import Run
from rlpipe.store.documents import Document
from rlpipe.text import count
from rlpipe.validation.statistics import Interval

logger = logging.getLogger(__name__)


class ServiceCheck(BaseModel):
    reason: str
    version: int | None = None
    verdict: Verdict = "unknown"
    improvement: Interval | None = None
    promised: Interval | None = None
    trial: TrialResult | None = None
    probe: ProbeRecord | None = None
    alarm: bool = False
    """Only the check that first finds a version worse raises it."""
    rolled_back: bool = False
    report: str = ""


class _Alarms(Document):
    """Each is raised once, so that `rlpipe release` lasts."""

    raised: list[tuple[int, Verdict]] = []


def check_service(run: Run, act: bool = True) -> ServiceCheck | None:
    """The record with its page, or None where the service has logged nothing."""
    if (record := service_record(run.settings, run.store)) is None:
        return None
    shown = {"version", "verdict", "improvement", "promised"}
    found = record.performance.model_dump(include=shown) if record.performance else {}
    check = ServiceCheck(reason=record.summary, trial=record.trial, probe=record.probe, **found)
    if act and record.performance and check.verdict in ("worse", "short"):
        _raise_alarm(run, record.performance, check)
    if check.alarm:
        record.hold = check.reason.removeprefix(record.summary).strip()
    if act:
        logger.log(logging.WARNING if check.alarm else logging.INFO, "%s", check.reason)
    key = f"{run.settings.name}/reports/service.html"
    page = render("service_page.html", name=run.settings.name, service=record)
    run.store.write(key, page.encode(errors="replace"))
    check.report = str(run.store.local(key))
    return check


def release_service(run: Run) -> str:
    """Give control back to the champion. Says so, where the service had handed back."""
    if not isinstance(run.settings, ControlPipeline):
        return ""
    ended = HandBacks(run.settings, run.store).release()
    return f" {count(len(ended), 'hand-back')} ended: the champion has control." if ended else ""


def _raise_alarm(run: Run, found: Performance, check: ServiceCheck) -> None:
    assert isinstance(run.settings, ControlPipeline)
    registry, key = run.registry, f"{run.settings.name}/alarms.json"
    alarms = run.store.recall(key, _Alarms, "An alarm may be raised again.")
    known = {verdict for version, verdict in alarms.raised if version == found.version}
    if registry.read().champion != found.version or known & {found.verdict, "worse"}:
        return
    why = found.reason[0].lower() + found.reason[1:]
    registry.set_hold(True, why)
    check.alarm = True
    check.reason += " Promotions are on hold until `rlpipe release`."
    if found.verdict == "worse" and run.settings.service.record.rollback:
        champion = registry.fall_back(why).champion
        check.rolled_back = True
        target = f"version {champion}" if champion else "the baseline"
        check.reason += f" Version {found.version} is rolled back to {target}."
    run.store.save(key, _Alarms(raised=[*alarms.raised, (found.version, found.verdict)]))
