"""One whole run of a pipeline, as the command line, Python and Prefect all make it."""

from contextlib import AbstractContextManager
from functools import partial

from rlpipe.operations.retrain_state import RetrainInputs, remember, terms_of
from rlpipe.operations.steps import recording
from rlpipe.pipeline import RunResult, Step, after_ingest, directly
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import ingest_and_remind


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
