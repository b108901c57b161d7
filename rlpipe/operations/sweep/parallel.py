"""A sweep's members on this machine, several at once."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import cast

from rlpipe.errors import StoppedError
from rlpipe.operations.sweep.runs import SweepRun
from rlpipe.operations.sweep.sweep import Outcome, attempt
from rlpipe.progress import Progress
from rlpipe.training.compute.machine import available_cores

logger = logging.getLogger(__name__)

_STOP_SECONDS = 30


def run_members(members: Sequence[SweepRun], jobs: int | None, progress: Progress) -> list[Outcome]:
    """The outcomes, in the members' order. A member that crashes takes only its process along."""
    jobs = min(jobs or available_cores(), len(members))
    waiting, outcomes = deque(members), dict[SweepRun, Outcome]()
    slots = [_Slot(max(1, available_cores() // jobs)) for _ in range(jobs)]
    progress("sweep", 0, len(members))
    try:
        while len(outcomes) < len(members):
            for slot in slots:
                if waiting and slot.member is None:
                    slot.give(waiting.popleft())
            busy = {slot.pipe: slot for slot in slots if slot.member}
            for pipe in wait(busy):
                member, outcome = busy[cast(Connection, pipe)].take()
                outcomes[member] = outcome
                logger.info("%s: %s", member.title, "failed" if outcome.error else "done")
                progress("sweep", len(outcomes), len(members))
    finally:
        for slot in slots:
            slot.stop()
    return [outcomes[member] for member in members]


class _Slot:
    """One process that plays members in turn, and so imports torch once."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.member: SweepRun | None = None
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._threads))
        self._process.start()
        theirs.close()

    def give(self, member: SweepRun) -> None:
        if not self._process.is_alive():
            self._start()
        self.member = member
        self.pipe.send(member)

    def take(self) -> tuple[SweepRun, Outcome]:
        member, self.member = self.member, None
        assert member is not None
        try:
            return member, self.pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            error = f"Its process ended with status {self._process.exitcode}."
            return member, Outcome.failed(member, error)

    def stop(self) -> None:
        self.pipe.close()
        if self.member:
            self._process.terminate()  # Training answers with a checkpoint.
        self._process.join(_STOP_SECONDS)
        self._process.kill()


def _serve(pipe: Connection, threads: int) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.setpgrp()  # Ctrl-C is for the parent, which then stops each process once.
    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        while True:
            pipe.send(attempt(pipe.recv()))
    except (EOFError, BrokenPipeError, StoppedError):
        return


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os._exit(1)
