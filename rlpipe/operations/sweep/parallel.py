"""A sweep's runs on this machine, several at once."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from rlpipe.allocator import claim_process
from rlpipe.errors import StoppedError
from rlpipe.operations.stopping import Terminated, interrupted_by_sigterm
from rlpipe.operations.sweep.results import Outcome
from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.operations.sweep.sweep import attempt
from rlpipe.progress import Progress
from rlpipe.training.compute.machine import available_cores

logger = logging.getLogger(__name__)

_STOP_SECONDS = 30


def run_in_processes(
    runs: Sequence[SweepRun], jobs: int | None, progress: Progress
) -> list[Outcome]:
    """The outcomes, in the runs' order. A run that crashes takes only its process along."""
    jobs = min(jobs or available_cores(), len(runs))
    waiting, outcomes = deque(runs), dict[SweepRun, Outcome]()
    slots = [_Slot(max(1, available_cores() // jobs)) for _ in range(jobs)]
    progress("sweep", 0, len(runs))
    try:
        while len(outcomes) < len(runs):
            for slot in slots:
                if waiting and slot.run is None:
                    slot.give(waiting.popleft())
            busy = {slot.pipe: slot for slot in slots if slot.run}
            for pipe in wait(busy):
                run, outcome = busy[cast(Connection, pipe)].take()
                outcomes[run] = outcome
                logger.info("%s: %s", run.title, "failed" if outcome.error else "done")
                progress("sweep", len(outcomes), len(runs))
    finally:
        for slot in slots:
            slot.stop()
        for slot in slots:
            slot.join()
    return [outcomes[run] for run in runs]


class _Slot:
    """One process that carries out runs in turn, and so imports torch once."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.run: SweepRun | None = None
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._threads))
        self._process.start()
        theirs.close()

    def give(self, run: SweepRun) -> None:
        if not self._process.is_alive():
            self._start()
        self.run = run
        self.pipe.send(run)

    def take(self) -> tuple[SweepRun, Outcome]:
        run, self.run = self.run, None
        assert run is not None
        try:
            return run, self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            error = f"Its process ended with status {self._process.exitcode}."
            return run, Outcome.failed(run, error)

    def stop(self) -> None:
        self.pipe.close()
        if self.run:
            self._process.terminate()  # Training answers with a checkpoint.

    def join(self) -> None:
        self._process.join(_STOP_SECONDS)
        self._process.kill()


def _serve(pipe: Connection, threads: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    claim_process()
    os.setpgrp()  # Ctrl-C is for the parent, which then stops each process once.
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(EOFError, BrokenPipeError, StoppedError, Terminated), interrupted_by_sigterm():
        while True:
            pipe.send(attempt(pipe.recv()))


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os._exit(1)
