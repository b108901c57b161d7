"""One whole run of a pipeline, as the command line, Python and Prefect all make it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from rlpipe.operations.retrain_state import RetrainInputs, remember, terms_of
from rlpipe.operations.steps import recording
from rlpipe.pipeline import RunResult, Step, after_ingest, directly
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import ingest_and_remind
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Store, Workspace


def lock_of(run: Run) -> str:
    return f"run/{run.settings.name}"


def turn(run: Run) -> AbstractContextManager[object]:
    """Runs of one pipeline never overlap: this waits for the one before."""
    waiting = f"Waiting for another run of {run.settings.name} to end."
    return run.store.lock(lock_of(run), waiting)


def run_pipeline(run: Run, step: Step = directly) -> RunResult:
    with turn(run), recording(run, "run", step) as step:
        terms = terms_of(run)
        logs = step("ingest", partial(ingest_and_remind, run))
        result = after_ingest(run, logs, step)
        reference = logs.artifact.reference
        remember(run, RetrainInputs(logs=reference, dataset=reference, terms=terms), result)
    return result


class _Forgetful(Store):
    def __init__(self, location: str, stage: str | None) -> None:
        super().__init__(location)
        self._stage = stage
        self._discarded: set[str] = set()

    def build(
        self, recipe: Recipe, make: Callable[[Workspace], dict[str, Any]]
    ) -> tuple[Artifact, bool]:
        if self._stage in (None, recipe.stage) and recipe.reference not in self._discarded:
            self._discarded.add(recipe.reference)
            self.discard(recipe)
        return super().build(recipe, make)


def forced(run: Run, stage: str | None = None) -> Run:
    """The same run, which reuses no result of this stage, or of any."""
    return replace(run, store=_Forgetful(run.store.location, stage))
