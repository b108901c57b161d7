"""The record of each run: its state, its settings and the artifacts that it used."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import StoppedError, StoreError, describe
from rlpipe.store.artifact import Artifact
from rlpipe.store.backend import lock_key
from rlpipe.store.documents import DamagedError, Document, encode
from rlpipe.store.objects import unique_name
from rlpipe.store.secrets import redact
from rlpipe.store.store import Store, before_use
from rlpipe.store.superseded import shrink_superseded

logger = logging.getLogger(__name__)

RUNS = "_runs"
GC_LOCK = "gc"


class StageRecord(BaseModel):
    artifact: str | None = None
    parents: dict[str, str] = {}
    reused: bool = False
    seconds: float = 0
    promoted: bool | None = None
    version: int | None = None
    reason: str | None = None


class RunRecord(Document):
    id: str
    pipeline: str
    command: str
    state: Literal["running", "done", "failed", "stopped", "killed"] = "running"
    """`killed` is never stored: it is a running run whose lock nobody holds."""
    started: datetime
    ended: datetime | None = None
    host: str
    process: int
    settings: dict[str, Any]
    stages: dict[str, StageRecord] = Field(default_factory=dict)
    uses: list[str] = Field(default_factory=list)
    """Every artifact that it looked for."""
    error: str | None = None

    @property
    def key(self) -> str:
        return f"{RUNS}/{self.pipeline}/{self.id}.json"

    @property
    def promoted_version(self) -> int | None:
        """The version that this run made. Repeating an earlier run's verdict makes none."""
        made = (stage for stage in self.stages.values() if stage.promoted and not stage.reused)
        return next((stage.version for stage in made), None)

    @property
    def reused(self) -> bool:
        """Whether it ended well and computed nothing."""
        stages = self.stages.values()
        return self.state == "done" and bool(stages) and all(stage.reused for stage in stages)


class Recorder:
    def __init__(self, store: Store, record: RunRecord) -> None:
        self.id = record.id
        self._store = store
        self._record = record
        self._new_dataset: Artifact | None = None
        self._turn = threading.Lock()

    def stage(self, name: str, result: BaseModel) -> None:
        """Note a finished stage from its result."""
        noted = StageRecord.model_validate(result.model_dump(include=set(StageRecord.model_fields)))
        if isinstance(artifact := getattr(result, "artifact", None), Artifact):
            noted.artifact, noted.parents = artifact.reference, artifact.manifest.parents
            self._shield(self._store, artifact.reference)
            if name == "ingest" and not noted.reused:
                self._new_dataset = artifact
        with self._turn:
            self._record.stages[name] = noted
            self._save()

    def _shield(self, store: Store, reference: str) -> None:
        with self._turn:
            if store.location != self._store.location or reference in self._record.uses:
                return
            self._record.uses.append(reference)
            self._save()
            # gc takes its lock and then reads the records; we write ours and then look at its
            # lock. So either it sees this use, or we see it and wait until it has finished.
            if store.backend.is_locked(GC_LOCK):
                with store.lock(GC_LOCK, "Waiting for `rlpipe gc` to finish."):
                    pass

    def _save(self) -> None:
        # On one line, which is several times quicker to encode: a run saves a dozen times.
        self._store.write(self._record.key, encode(self._record, indent=None))

    def _end(self, error: BaseException | None) -> None:
        record = self._record
        record.ended, record.uses = datetime.now(UTC), sorted(record.uses)
        if error is None:
            record.state = "done"
        elif isinstance(error, StoppedError) or not isinstance(error, Exception | SystemExit):
            # Ctrl-C, SIGTERM and Prefect's cancellation are no `Exception`.
            record.state = "stopped"
        else:
            record.state, record.error = "failed", redact(describe(error))
        try:
            self._save()
        except StoreError as failure:
            # The run's own outcome matters more than its record.
            if error is None:
                logger.warning("The end of the run was not recorded. %s", failure)
        if self._new_dataset and record.state != "stopped":
            self._shrink(self._new_dataset)

    def _shrink(self, newest: Artifact) -> None:
        try:
            # As for gc: a run that starts to use something meanwhile waits for this lock.
            with self._store.try_lock(GC_LOCK) as ours:
                if ours:
                    shrink_superseded(self._store, newest, _in_use(self._store))
        except StoreError as error:
            logger.warning("Earlier datasets were not shrunk. %s", error)


@contextmanager
def record_run(
    store: Store, settings: PipelineSettings, command: str = "run"
) -> Iterator[Recorder]:
    """Record what happens inside the block as one run, and keep `gc` from what it uses."""
    record = RunRecord(
        id=unique_name(),
        pipeline=settings.name,
        command=command,
        started=datetime.now(UTC),
        host=socket.gethostname(),
        process=os.getpid(),
        settings=redact(settings.as_json()),
    )
    recorder = Recorder(store, record)
    with store.lock(record.key):
        recorder._save()
        token = before_use.set(recorder._shield)
        try:
            yield recorder
        except BaseException as error:
            recorder._end(error)
            raise
        else:
            recorder._end(None)
        finally:
            before_use.reset(token)


def read_run(store: Store, key: str) -> RunRecord | None:
    record = store.load(key, RunRecord)
    if record and record.state == "running" and not store.backend.is_locked(key):
        record = store.load(key, RunRecord)  # it may have ended a moment ago
        if record and record.state == "running":
            record.state = "killed"
    return record


def _in_use(store: Store) -> set[str]:
    """What live runs use, and what each pipeline's latest run used."""
    keys, locks = run_keys(store), set(store.keys("_locks"))
    latest = {key.split("/")[1]: key for key in reversed(keys)}
    wanted = {*latest.values(), *(key for key in keys if lock_key(key) in locks)}
    used: set[str] = set()
    for key in wanted:
        with suppress(DamagedError):
            if (record := read_run(store, key)) is not None:
                is_current = record.state == "running" or key in latest.values()
                used.update(record.uses if is_current else ())
    return used


def run_keys(store: Store, name: str | None = None) -> list[str]:
    """The records of one pipeline or of all, newest first."""
    keys = store.keys(RUNS if name is None else f"{RUNS}/{name}")
    return sorted(keys, key=lambda key: key.rpartition("/")[2], reverse=True)


def list_runs(store: Store, name: str | None = None, limit: int | None = None) -> list[RunRecord]:
    """The runs of one pipeline or of all, newest first."""
    records = []
    for key in run_keys(store, name)[:limit]:
        try:
            if record := read_run(store, key):
                records.append(record)
        except DamagedError as error:
            logger.warning("%s That run is left out.", error)
    return records
