"""Reading the latest part of the service's log, with the files that are still being written."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.service_log import SUFFIX, TIME, Tags
from rlpipe.errors import InputError
from rlpipe.serving.experiments.measurement import TrialPlan, TrialProgress, measured
from rlpipe.serving.experiments.probe import ProbePlan, ProbeProgress, said_of
from rlpipe.serving.experiments.running import Files
from rlpipe.serving.guards.hand_backs import HandBacks
from rlpipe.serving.record import ProbeRecord, ServiceRecord
from rlpipe.serving.step_log import log_folder
from rlpipe.store.documents import DamagedError
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Experiment, ExperimentKind, Ledger
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)

MOST_FILES = 500
MOST_ROWS = 500_000


def service_record(settings: PipelineSettings, store: Store) -> ServiceRecord | None:
    """None where the service has done nothing that says anything."""
    if not isinstance(settings, ControlPipeline):
        return None
    ledger = (registry := Registry(store, settings.name)).read()
    record = ServiceRecord(probe=probe_record(registry, ledger))
    if trial := _latest(ledger, "trial"):
        own = Files(registry, trial.number)
        with _passed_over():
            units = own.units(TrialProgress)
            record.trial = measured(trial, own.plan(TrialPlan), units, settings.service.money)
    if record.trial and ledger.winner:
        record.trial.reason += " `rlpipe promote` makes it the champion."
    if logged := _latest_steps(log_folder(settings)):
        from rlpipe.serving.disagreement import shadow_of
        from rlpipe.serving.performance import performance_of

        (hand_backs := HandBacks(settings, store)).refresh()
        record.performance = performance_of(*logged, settings, store, ledger)
        record.shadow = shadow_of(*logged)
        record.hold = ledger.hold.reason if ledger.hold else None
        record.hand_backs = list(map(str, hand_backs.standing))
    return record if record.summary else None


def probe_record(registry: Registry, ledger: Ledger) -> ProbeRecord | None:
    if (probe := _latest(ledger, "probe")) is None:
        return None
    record = ProbeRecord(running=probe.running, reason=probe.reason)
    own = Files(registry, probe.number)
    with _passed_over():
        if probe.running and (units := own.units(ProbeProgress)):
            record.reason = f"{probe} is running: {said_of(own.plan(ProbePlan), units)}"
    return record


def _latest(ledger: Ledger, kind: ExperimentKind) -> Experiment | None:
    """One that runs comes first."""
    own = [each for each in ledger.experiments if each.kind == kind]
    return max(own, key=lambda each: (each.running, each.number), default=None)


@contextmanager
def _passed_over() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        logger.warning("%s", error)


def _latest_steps(folder: Path | None) -> tuple[Any, Tags] | None:
    files = sorted(folder.glob(f"*{SUFFIX}*"), reverse=True)[:MOST_FILES] if folder else []
    if not files:
        return None

    import pandas as pd

    from rlpipe.ingest.tables.steps import read_steps

    tables: list[pd.DataFrame] = []
    tags = None
    while files and sum(map(len, tables)) < MOST_ROWS:
        try:
            table, own_tags = read_steps(file := files.pop(0))
            tables, tags = [table, *tables], tags or own_tags
        except (InputError, OSError) as error:
            logger.warning("Passed over %s: %s", file, error)
    if tags is None:
        return None
    return pd.concat(tables).sort_values(TIME, kind="stable", ignore_index=True), tags
