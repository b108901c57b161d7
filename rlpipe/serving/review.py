"""Reading the latest part of the service's log, with the files that are still being written."""

import logging

from rlpipe.config.control import ControlPipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.service_log import SUFFIX, TIME
from rlpipe.errors import InputError
from rlpipe.serving.guards.hand_backs import HandBacks
from rlpipe.serving.record import ServiceRecord
from rlpipe.serving.step_log import log_folder
from rlpipe.store.registry import Registry
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)

MOST_FILES = 500
MOST_ROWS = 500_000


def service_record(settings: PipelineSettings, store: Store) -> ServiceRecord | None:
    """None where the service has logged nothing that says anything."""
    if not isinstance(settings, ControlPipeline) or not (folder := log_folder(settings)):
        return None
    if not (files := sorted(folder.glob(f"*{SUFFIX}*"), reverse=True)[:MOST_FILES]):
        return None

    import pandas as pd

    from rlpipe.ingest.tables.steps import read_steps
    from rlpipe.serving.disagreement import shadow_of
    from rlpipe.serving.performance import performance_of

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
    steps = pd.concat(tables).sort_values(TIME, kind="stable", ignore_index=True)
    ledger = Registry(store, settings.name).read()
    (hand_backs := HandBacks(settings, store)).refresh()
    record = ServiceRecord(
        performance=performance_of(steps, tags, settings, store, ledger),
        shadow=shadow_of(steps, tags),
        hold=ledger.hold.reason if ledger.hold else None,
        hand_backs=list(map(str, hand_backs.standing)),
    )
    return record if record.summary else None
