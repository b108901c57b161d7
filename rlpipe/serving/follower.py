"""Following a pipeline's champion, and its probe or trial, in the store, from a thread."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ValidationError

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.errors import StoreError, describe
from rlpipe.ingest.limits import Limits, limited
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.policy.signature import Signature
from rlpipe.serving.baseline import Baseline, baseline_of
from rlpipe.serving.experiments.measurement import TrialPlan
from rlpipe.serving.experiments.probe import Probe, ProbePlan
from rlpipe.serving.experiments.running import Files
from rlpipe.serving.experiments.trial import Trial
from rlpipe.serving.guards.hand_backs import HandBacks
from rlpipe.serving.guards.watch import Guards
from rlpipe.serving.served import Served, Watched, mask_names, tags_of
from rlpipe.store.documents import DamagedError, refuse_newer
from rlpipe.store.registry import CHAMPION_FORMAT, Registry
from rlpipe.store.registry_records import Experiment, Ledger, Verdict
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)

Candidates = Literal["never", "without a champion", "first"]
"""When a candidate that waits for approval is followed."""
_LONGEST_PAUSE = 30


class _Pointer(BaseModel):
    """champion.json."""

    format: int
    version: int | None
    files: dict[str, str]
    checksums: dict[str, str]


class Follower:
    """`current` is replaced at one stroke, and only by a policy that was checked and loaded."""

    def __init__(
        self,
        settings: ControlPipeline,
        store: Store,
        export: Callable[[Path, str], bytes],
        candidates: Candidates = "never",
    ) -> None:
        """Only a service that may act, and so follows no candidate, takes part in experiments."""
        self.current: Served | None = None
        self.experiment: Probe | Trial | None = None
        """It stays when it is over."""
        self.problem: str | None = None
        """Why `current` may not be what the store names."""
        self.swaps = 0
        self.hand_backs = HandBacks(settings, store)
        self._settings, self._store, self._export = settings, store, export
        self._registry, self._candidates = Registry(store, settings.name), candidates
        self._loaded: _Pointer | Verdict | None = None
        self._tried: _Pointer | Verdict | None = None
        self._pause = self._retry_at = 0.0
        self._trouble: str | None = None
        self._known: tuple[bytes | None, Ledger] = None, Ledger()
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        self.refresh()
        if not (self.current or self.problem or self.experiment):
            logger.info("%r has no champion yet. Waiting for one.", self._settings.name)
        threading.Thread(target=self._work, name="follower", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        with suppress(StoreError):
            if self.experiment:
                self.experiment.sync()

    def refresh(self) -> None:
        self._refresh_champion()
        try:
            if self._candidates == "never":
                self._refresh_experiment()
            trouble = None
        except Exception as error:
            trouble = describe(error)
            if trouble not in (self._trouble, self.problem):
                logger.warning("%s No probe or trial runs meanwhile.", trouble)
        self._trouble = trouble
        if self.experiment:
            self.experiment.paused = trouble is not None

    def _refresh_champion(self) -> None:
        try:
            self.hand_backs.refresh()
            wanted = self._wanted()
            if wanted != self._loaded:
                if wanted == self._tried and time.monotonic() < self._retry_at:
                    return
                self._change_to(wanted)
            self.problem = None
        except Exception as error:  # Whatever is wrong with the store, the old champion goes on.
            problem = describe(error)
            if problem != self.problem:
                outcome = f"Keeping {self.current}" if self.current else "Nothing is served yet"
                logger.warning("%s %s.", problem, outcome)
            self.problem = problem

    def _refresh_experiment(self) -> None:
        # A long history takes longer to check than a step does, so only a changed one is read.
        if (content := self._store.read(f"{self._settings.name}/registry.json")) != self._known[0]:
            self._known = content, self._registry.read()
        ledger = self._known[1]
        record, running = ledger.running, self.experiment
        if running and not running.over and running.record != record:
            running.over = True
            logger.info("%s", ledger.experiments[running.record.number - 1].reason)
        if record is None:
            return
        if running is None or running.record != record:
            running = self._experiment(record)
            logger.info("%s", record.reason)
        if record.against != ledger.champion:
            running.end("The champion has changed.")
        self.experiment = running
        running.sync()

    def _experiment(self, record: Experiment) -> Probe | Trial:
        files, own_limits = Files(self._registry, record.number), self._settings.limits
        if record.weights:
            plan = files.plan(TrialPlan)
            onnx = self._store.local(files.policy_key, plan.onnx).read_bytes()
            candidate = self._served(onnx, record.weights, None, [plan.dataset], plan.limits)
            return Trial(record, plan, candidate, self._registry, own_limits)
        steps = files.plan(ProbePlan)
        if (found := self._store.get(steps.dataset)) is None:
            raise DamagedError("The log that the probe was planned from is not in the store.")
        spaces = Dataset(found.path).spaces
        signature = Signature.of(spaces, spaces.action)
        watched = self._watched(signature, [], [steps.dataset], steps.limits)
        return Probe(record, steps, watched, self._registry, own_limits)

    def _work(self) -> None:
        while not self._stop.wait(self._settings.service.poll):
            self.refresh()

    def _wanted(self) -> _Pointer | Verdict | None:
        pointer = self._pointer()
        if self._candidates == "never" or (pointer and self._candidates != "first"):
            return pointer
        for entry, verdict in self._registry.read().verdicts()[:1]:
            if entry.event in ("awaiting_approval", "held"):
                return verdict
        return pointer

    def _pointer(self) -> _Pointer | None:
        key = f"{self._settings.name}/champion.json"
        where = self._store.describe(key)
        if (content := self._store.read(key)) is None:
            if isinstance(self._loaded, _Pointer):
                raise DamagedError(f"{where} is missing.")
            return None
        try:
            pointer = _Pointer.model_validate_json(content)
        except ValidationError:
            raise DamagedError(f"{where} is damaged.") from None
        refuse_newer(pointer.format, CHAMPION_FORMAT, where)
        return None if pointer.version is None else pointer

    def _change_to(self, wanted: _Pointer | Verdict | None) -> None:
        # An export takes seconds, so one that fails is not tried at every poll.
        self._pause = 2 * self._pause if wanted == self._tried else self._settings.service.poll
        self._tried, self._retry_at = wanted, time.monotonic() + min(self._pause, _LONGEST_PAUSE)
        if isinstance(wanted, Verdict):
            self.current = self._candidate(wanted)
        else:
            self.current = self._champion(wanted) if wanted else None
        self._loaded, self.swaps = wanted, self.swaps + 1
        said = f"Serving {self.current}." if wanted else "There is no champion any more."
        logger.info("%s", said)

    def _champion(self, pointer: _Pointer) -> Served:
        weights = pointer.checksums["policy"]
        kind = "onnx" if "onnx" in pointer.files else "policy"
        key = f"{self._settings.name}/{pointer.files[kind]}"
        file = self._store.local(key, pointer.checksums[kind])
        content = file.read_bytes() if kind == "onnx" else self._export(file, weights)
        logs = []
        with suppress(StoreError):
            logs = [each.dataset for each in self._registry.read().versions[: pointer.version]]
        return self._served(content, weights, pointer.version, logs, {})

    def _candidate(self, verdict: Verdict) -> Served:
        validation = self._store.manifest(verdict.validation)
        parents = list(validation.parents.values()) if validation else []
        dataset = next((each for each in parents if each.startswith("ingest/")), None)
        for artifact in filter(None, (self._store.get(p) for p in parents if p != dataset)):
            if file := artifact.file_with(verdict.weights):
                onnx = self._export(file, verdict.weights)
                return self._served(onnx, verdict.weights, None, [dataset] if dataset else [], {})
        raise DamagedError("The candidate that waits for approval is not in the store.")

    def _served(
        self, onnx: bytes, weights: str, version: int | None, logs: list[str], limits: Limits
    ) -> Served:
        if (model := ExportedPolicy(onnx)).metadata["checkpoint_sha256"] != weights:
            raise DamagedError(f"The ONNX file was not made from policy {weights[:12]}.")
        masks = mask_names(model)
        watched = self._watched(model.signature, masks, logs, limits)
        return Served(**vars(watched), model=model, version=version, weights=weights, masks=masks)

    def _watched(
        self, signature: Signature, masks: list[str], logs: list[str], limits: Limits
    ) -> Watched:
        """`logs` are those of every version so far. `limits` hold beside the pipeline file's."""
        log = logs[-1] if logs else None
        settings, period, dataset = self._settings, self._period(log), None
        baseline, tags = Baseline(np.zeros(0)), tags_of(signature, masks, settings)
        with suppress(StoreError):
            dataset = Dataset(found.path) if log and (found := self._store.get(log)) else None
            baseline = baseline_of(logs, settings, self._store)
        if dataset is None or dataset.spaces.observation.logged.size != len(tags.readings):
            dataset = None
            logger.warning("The policy's log is not in the store, so its sensors are not judged.")
        action = limited(limited(signature.action, settings.limits, period), limits, period)
        guards = Guards(settings, action, tags, dataset, period, baseline, self.hand_backs)
        return Watched(signature, period, guards, action)

    def _period(self, dataset: str | None) -> float | None:
        settings = self._settings
        if settings.service.period:
            return settings.service.period
        with suppress(StoreError):
            manifest = self._store.manifest(dataset) if dataset else None
            if manifest and (period := manifest.summary.get("period")):
                return float(period)
        if self.current:
            return self.current.period
        return settings.data.grid if settings.data else None
