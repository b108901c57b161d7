"""A sweep's runs on this machine, several at once."""

import logging
import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from rlpipe.allocator import claim_process
from rlpipe.errors import StoppedError, describe
from rlpipe.operations.stopping import Terminated, interrupted_by_sigterm
from rlpipe.operations.sweep.results import Outcome
from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.operations.sweep.sweep import opened, train_and_score
from rlpipe.processes import Child
from rlpipe.progress import Progress
from rlpipe.training.compute.machine import available_cores

logger = logging.getLogger(__name__)

_STOP_SECONDS = 30


def run_in_processes(
    runs: Sequence[SweepRun], jobs: int | None, progress: Progress
) -> list[Outcome]:
    """The outcomes, in the runs' order. A run that crashes takes only its process along."""
    jobs = min(jobs or available_cores(), len(runs))
    threads = os.environ.get("OMP_NUM_THREADS", str(max(1, available_cores() // jobs)))
    waiting, outcomes = deque(runs), dict[SweepRun, Outcome]()
    busy: dict[Child, SweepRun] = {}
    progress("sweep", 0, len(runs))
    try:
        while waiting or busy:
            while waiting and len(busy) < jobs:
                run, variables = waiting.popleft(), {"OMP_NUM_THREADS": threads}
                child = Child(f"{__name__}:_serve", grace=_STOP_SECONDS, environment=variables)
                busy[child] = run
                child.send(run)
            ready = wait([child.connection for child in busy])
            child = next(child for child in busy if child.connection in ready)
            run = busy[child]
            outcomes[run] = _outcome(child, run)
            logger.info("%s: %s", run.title, "failed" if outcomes[run].error else "done")
            progress("sweep", len(outcomes), len(runs))
            if waiting and child.poll() is None:  # It has imported torch already.
                busy[child] = waiting.popleft()
                child.send(busy[child])
            else:
                child.close()
                del busy[child]
    finally:
        for child in busy:
            child.terminate()  # Training answers with a checkpoint.
        for child in busy:
            child.close()
    return [outcomes[run] for run in runs]


def _outcome(child: Child, run: SweepRun) -> Outcome:
    try:
        outcome: Outcome = child.connection.recv()
    except (EOFError, OSError):
        return Outcome.failed(run, f"Its process ended with status {child.wait()}.")
    return outcome


def _serve(connection: Connection) -> None:
    claim_process()
    with suppress(EOFError, BrokenPipeError, StoppedError, Terminated), interrupted_by_sigterm():
        while True:
            connection.send(_attempt(connection.recv()))


def _attempt(sweep_run: SweepRun) -> Outcome:
    """A run's failure is its outcome, so that it loses no other run."""
    try:
        return train_and_score(opened(sweep_run), sweep_run.label)
    except StoppedError:
        raise
    except (Exception, SystemExit) as error:
        return Outcome.failed(sweep_run, describe(error))
