"""One whole run of a pipeline, as the command line, Python and Prefect all make it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from rlpipe.operations.retrain_state import RetrainInputs, remember, terms_of
from rlpipe.operations.single import ingest_alone, promote_winner
from rlpipe.operations.steps import recording
from rlpipe.pipeline import STAGES, RunResult, after_ingest, found, stages_until
from rlpipe.stages import ingest
from rlpipe.stages.base import Run
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Store, Workspace
from rlpipe.validation.gate.notices import warn_of_idle_settings


def lock_of(run: Run) -> str:
    return f"run/{run.settings.name}"


def turn(run: Run) -> AbstractContextManager[object]:
    """Runs of one pipeline never overlap: this waits for the one before."""
    waiting = f"Waiting for another run of {run.settings.name} to end."
    return run.store.lock(lock_of(run), waiting)


def run_pipeline(run: Run, until: str = "promote") -> RunResult:
    if until != "promote":  # It leaves the registry alone, so a tuner may run several at once.
        stages_until(run, until)
        with recording(run, "run") as run:
            return after_ingest(run, ingest_alone(run), until)
    with turn(run), recording(run, "run") as run:
        promote_winner(run)
        terms, logs = terms_of(run), ingest_alone(run)
        result = after_ingest(run, logs)
        reference = logs.artifact.reference
        remember(run, RetrainInputs(logs=reference, dataset=reference, terms=terms), result)
    return result


class Planned(BaseModel):
    reused: bool
    simulator_steps: int | None = 0
    """At most. None where the environment sets no limit on an episode's length."""


def plan(run: Run, force: bool = False, until: str = "promote") -> dict[str, Planned | None]:
    """What a run would do, found without writing. A stage that it does not have is None."""
    warn_of_idle_settings(run.settings)
    limit, dataset = run.kind.episode_limit(), None if force else run.store.find(ingest.recipe(run))
    chain = dataset and found(run, dataset)
    stages: dict[str, Planned | None] = {"ingest": Planned(reused=dataset is not None)}
    stages |= dict.fromkeys(stage.name for stage in STAGES)
    for stage in stages_until(run, until):
        if getattr(chain, stage.name, None) and (stage.name, until) != ("validate", "validate"):
            stages[stage.name] = Planned(reused=True)
        else:
            is_unbounded = limit is None and stage.cost(run, 1) != stage.cost(run, 0)
            steps = None if is_unbounded else stage.cost(run, limit or 0)
            stages[stage.name] = Planned(reused=False, simulator_steps=steps)
    return stages | {"promote": Planned(reused=False) if until == "promote" else None}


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
