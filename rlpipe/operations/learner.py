"""The life of a learner other than rank 0: it builds each stage's loss, and computes gradients."""

import atexit
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from rlpipe.allocator import claim_process
from rlpipe.config.pipeline import pipeline_class
from rlpipe.errors import InputError, StoreError
from rlpipe.pipeline import given_policy, run_of
from rlpipe.policy.header import POLICY_FILE
from rlpipe.seeds import derive_seed
from rlpipe.stages import rehearse
from rlpipe.stages.base import Run
from rlpipe.stages.training import section_of, settings_that_matter
from rlpipe.store.documents import digest_of
from rlpipe.training.handoff import Inputs


def join_torchrun(run: Run) -> None:
    """Under `torchrun`, only rank 0 comes back from here. The others serve it until it ends."""
    rank, learners = run.settings.runtime.torchrun_rank, run.settings.runtime.learners
    if rank is None:
        return
    if (started := int(os.environ["WORLD_SIZE"])) != learners:
        raise InputError(f"runtime.learners is {learners}, and torchrun started {started} ranks.")
    from rlpipe.training.learners.group import next_stage, torchrun_store

    store = torchrun_store()
    if rank == 0:
        atexit.register(store.set, "ended", "")
        return
    for number in (signal.SIGINT, signal.SIGTERM):  # Rank 0 ends its tick and saves, first.
        signal.signal(number, signal.SIG_IGN)
    while True:
        stage = next_stage(store)
        while not stage.check(["order"]):
            if store.check(["ended"]):
                _exit(0)
            time.sleep(0.2)
        _serve(run, stage, rank, int(os.environ["LOCAL_RANK"]))


def serve_parent(parent: object, rank: int, file: str, document: Any, folder: str) -> None:
    """A learner that rank 0 started on its own machine."""
    claim_process()
    from torch.distributed import FileStore  # type: ignore[attr-defined]

    settings = pipeline_class(document["kind"]).model_validate(document, context={"folder": folder})
    _serve(run_of(settings), FileStore(file), rank, rank)
    _exit(0)


def _serve(run: Run, store: Any, rank: int, gpu: int) -> None:
    from rlpipe.training.learners.gradients import Replica
    from rlpipe.training.learners.group import joined, order_in

    try:
        order = order_in(run.store, store)
        trainer = _trainer(run, order, gpu)
        store.set(f"ready/{rank}", "")
        replica = Replica(trainer.loss_module, trainer.optimization_stepper.gradients)
        with joined(store, rank, run.settings, trainer, order["secret"]), trainer.context:
            replica.follow(derive_seed(run.settings.seed, order["stage"], "learner"))
    except Exception as error:
        try:
            store.set(f"error/{rank}", f"{type(error).__name__}: {error}")
        finally:
            print(f"Learner {rank} stops: {error}", file=sys.stderr)
            _exit(1)


def _trainer(run: Run, order: dict[str, Any], gpu: int) -> Any:
    """From this rank's own settings. The order names only what is in the store."""
    stage, parents, start = order["stage"], order["parents"], order["start"]
    runs = [run] if rehearse.absent(run) else [run, rehearse.without_env(run)]
    for run in runs:
        has_it = stage in ("pretrain", "finetune") and section_of(run, stage)
        if has_it and digest_of(settings_that_matter(run, stage, not start)) == order["settings"]:
            break
    else:
        raise InputError("its pipeline's settings or code differ from rank 0's")

    def folder(role: str) -> Path:
        if artifact := run.store.get(parents[role]):
            return artifact.path
        raise StoreError(f"{parents[role]} is not in its store. All ranks need the same `store`")

    checkpoint = None
    if start:
        given = given_policy(run)[0]
        checkpoint = (
            given.path if given and given.content == start else folder("start") / POLICY_FILE
        )
    runtime = run.settings.runtime.changed(device=f"cuda:{gpu}" if order["on_gpu"] else "cpu")
    run = replace(run, settings=run.settings.changed(runtime=runtime))
    section = section_of(run, stage).changed(hooks=())
    simulator = folder("simulator") if "simulator" in parents else None
    return run.kind.trainer(section, Inputs(folder("dataset"), checkpoint, simulator))


def _exit(status: int) -> NoReturn:
    """At once: the command that this process was started with is rank 0's to finish."""
    sys.stderr.flush()
    os._exit(status)
