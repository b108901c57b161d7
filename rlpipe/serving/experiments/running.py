"""What a probe and a trial share: a stored plan, each unit's progress, and the end."""

import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from rlpipe.config.limits import LimitSettings
from rlpipe.data.service_log import Tags
from rlpipe.errors import StoreError
from rlpipe.formulas.columns import matching
from rlpipe.ingest.limits import Limits
from rlpipe.serving.served import Watched
from rlpipe.store.documents import AnyDocument, DamagedError, Document, digest_of
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Experiment, TrialVerdict

logger = logging.getLogger(__name__)

MOST_UNITS = 100
"""That take part through one service. Later ones go on as usual."""
Edges = dict[str, tuple[float, float]]
Ending = tuple[str, TrialVerdict | None]


class Plan(Document):
    dataset: str
    """The log that the guards take their measure from."""
    period: float | None
    limits: dict[str, LimitSettings]
    """As the person who started it saw them, which may be later than the service did."""
    steps: int
    """Its length, at most."""
    horizon: int
    """Steps that cover most of the plant's response."""


class Progress(Document):
    unit: str
    step: int = -1
    when: float = math.nan
    """The time of that step."""


AnyPlan = TypeVar("AnyPlan", bound=Plan)
AnyProgress = TypeVar("AnyProgress", bound=Progress)


class Files:
    """An experiment's objects in the store. Each unit has its own, so no two services share one."""

    def __init__(self, registry: Registry, number: int) -> None:
        self._store, self._folder = registry.store, f"{registry.name}/experiments/{number}"
        self.plan_key, self.policy_key = f"{self._folder}/plan.json", f"{self._folder}/policy.onnx"

    def plan(self, model: type[AnyDocument]) -> AnyDocument:
        if (plan := self._store.load(self.plan_key, model)) is None:
            raise DamagedError(f"{self._store.describe(self.plan_key)} is missing.")
        return plan

    def units(self, model: type[AnyDocument]) -> list[AnyDocument]:
        keys = self._store.keys(f"{self._folder}/units")
        return [unit for key in keys if (unit := self._store.load(key, model))]

    def save(self, progress: Progress) -> None:
        self._store.save(f"{self._folder}/units/{digest_of(progress.unit)[:20]}.json", progress)


def edges_of(readings: tuple[str, ...], *sections: Limits) -> Edges:
    """The tightest limits of each reading that has any."""
    edges: Edges = {}
    for pattern, limit in (item for section in sections for item in section.items()):
        for name in matching(pattern, readings):
            low, high = edges.get(name, (-math.inf, math.inf))
            edges[name] = (
                low if limit.min is None else max(low, limit.min),
                high if limit.max is None else min(high, limit.max),
            )
    return edges


class Running(ABC, Generic[AnyPlan, AnyProgress]):
    """Steps call it on the service's own thread, and only `sync` waits for the store."""

    progress_type: type[AnyProgress]

    def __init__(
        self, record: Experiment, plan: AnyPlan, watched: Watched, registry: Registry, own: Limits
    ) -> None:
        """`own` are the service's limits, which hold beside the plan's."""
        self.record, self.plan, self.watched = record, plan, watched
        self._edges = edges_of(watched.tags.readings, own, plan.limits)
        self.paused = self.over = False
        """It is paused while the store is out of reach, since nobody could stop it then."""
        self._registry, self._files = registry, Files(registry, record.number)
        self._units = {each.unit: each for each in self._files.units(self.progress_type)}
        self._saved = {unit: each.step for unit, each in self._units.items()}
        self._ending: Ending | None = None
        self._syncing, self._writer = threading.Lock(), ThreadPoolExecutor(1, "experiment")

    @property
    def active(self) -> bool:
        return not (self.paused or self.over or self._ending)

    def join(self, unit: str, when: float) -> bool:
        """Whether this step of the unit is part of it.

        A unit's plan begins at its first step, and then keeps to the plant's time, through gaps
        and restarts. A simulation that sends no time goes on by one step.
        """
        if not self.active or (unit not in self._units and len(self._units) >= MOST_UNITS):
            return False
        if hand_back := self.watched.guards.hand_backs.of(unit):
            self.end(f"The service handed back: {hand_back.cause}")
            return False
        own = self._units.get(unit) or self._units.setdefault(unit, self.progress_type(unit=unit))
        passed = (when - own.when) / (self.watched.period or math.nan)
        steps = round(passed) if passed > 1 else 1
        own.step, own.when = own.step + steps, when
        self._advanced(own, steps)
        if own.step >= self.plan.steps:
            self.end("It has run for as long as was planned.")
        return self.active

    def end(self, reason: str, verdict: TrialVerdict | None = None) -> None:
        """It holds at once."""
        self._ending = self._ending or (reason, verdict)
        self._sync_soon()

    def sync(self) -> None:
        """Save the progress, and record the end if it has come."""
        with self._syncing:
            if self.over:
                return
            ending = self._ending
            for unit, own in list(self._units.items()):
                if self._saved.get(unit) != (step := own.step):
                    self._files.save(own)
                    self._saved[unit] = step
            if ending := self._outcome(ending):
                self._ending = ending
                self._registry.end_experiment(self.record, *ending)
                self.over = True
                logger.info("%s", ending[0])

    def _sync_soon(self) -> None:
        def attempt() -> None:
            with suppress(StoreError):  # The next poll tries again, and says what is wrong.
                self.sync()

        self._writer.submit(attempt)

    @abstractmethod
    def served_for(self, unit: str, champion: Watched | None) -> Watched:
        """Whose guards and policy take the step of a unit that has joined."""

    @abstractmethod
    def marks(self, unit: str, tags: Tags) -> tuple[Tags, Mapping[str, Any]]:
        """The log's columns for that step, and the values of those that are added."""

    @abstractmethod
    def _advanced(self, own: AnyProgress, steps: int) -> None: ...

    @abstractmethod
    def _outcome(self, ending: Ending | None) -> Ending | None:
        """What the registry is to say, if it has ended."""
