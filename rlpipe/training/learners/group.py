"""How learners find each other: started here on loopback, or by `torchrun` across machines."""

import hmac
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import RlpipeError, StoreError
from rlpipe.processes import Child
from rlpipe.store.objects import unique_name
from rlpipe.store.store import Store, open_store
from rlpipe.training.learners.gradients import Leader
from rlpipe.training.trainer import Trainer

SILENCE = timedelta(seconds=40)
"""After which a rank counts as dead. One whose process ended is noticed at once."""
_SECONDS_TO_START = 1800
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_LEARNER = "rlpipe.operations.learner:serve_parent"
_ORDERS = "_learners"
_stages = itertools.count()


class LearnerError(RlpipeError):
    """Another learner died, fell silent or could not start."""


@cache
def torchrun_store() -> Any:
    store, _, _ = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    return dist.PrefixStore(f"rlpipe/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)  # type: ignore[attr-defined]


def next_stage(store: Any) -> Any:
    """Every rank calls this once for each stage, and so gets the same keys."""
    return dist.PrefixStore(str(next(_stages)), store)  # type: ignore[attr-defined]


def order_in(artifacts: Store, store: Any) -> dict[str, Any]:
    """What rank 0 wants built, with the stage's secret. The open rendezvous only says where."""
    if (order := artifacts.read(f"{_ORDERS}/{store.get('order').decode()}/order.json")) is None:
        raise StoreError("rank 0's order is not in its store. All ranks need the same `store`")
    return dict(json.loads(order))


@contextmanager
def _ordered(settings: PipelineSettings, store: Any, order: dict[str, Any]) -> Iterator[None]:
    artifacts, name = open_store(settings.resolve(settings.store)), unique_name()
    folder = artifacts.backend.folder / _ORDERS / name
    folder.mkdir(0o700, parents=True)
    try:
        artifacts.write(f"{_ORDERS}/{name}/order.json", json.dumps(order).encode())
        store.set("order", name)
        yield
    finally:
        artifacts.clear(f"{_ORDERS}/{name}")


@contextmanager
def joined(
    store: Any, rank: int, settings: PipelineSettings, trainer: Trainer, secret: str
) -> Iterator[None]:
    runtime, learners = trainer.context.runtime, settings.runtime.learners
    backend = "gloo" if runtime.device == "cpu" else "cpu:gloo,cuda:nccl"
    with ExitStack() as stack:
        if settings.runtime.torchrun_rank is None:
            for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                stack.callback(_set_variable, name, os.environ.get(name))
                os.environ[name] = _LOOPBACK
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # torch puts in its own
        dist.init_process_group(backend, None, SILENCE, learners, rank, store)
        stack.callback(dist.destroy_process_group)
        _check_each_other(secret, rank, learners)
        yield


def _check_each_other(secret: str, rank: int, learners: int) -> None:
    """gloo takes whoever connects first, so each pair shows the secret before any weights move."""

    def proof(sender: int, receiver: int) -> list[int]:
        return list(hmac.digest(secret.encode(), f"{sender} to {receiver}".encode(), "sha256"))

    ours = torch.tensor([proof(rank, other) for other in range(learners)])
    theirs = torch.empty_like(ours)
    dist.all_to_all_single(theirs, ours)
    for other, given in enumerate(theirs.tolist()):
        if given != proof(other, rank):
            raise LearnerError(f"What joined as learner {other} does not know this stage's secret")


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


@contextmanager
def led(trainer: Trainer, settings: PipelineSettings, order: dict[str, Any]) -> Iterator[None]:
    """Inside this, the trainer's updates are shared. `order` tells the others what to build."""
    stepper, ranks = trainer.optimization_stepper, range(1, settings.runtime.learners)
    with ExitStack() as stack:
        children: dict[int, Child] = {}
        if settings.runtime.torchrun_rank is None:
            file = f"{stack.enter_context(tempfile.TemporaryDirectory())}/learners"
            store: Any = dist.FileStore(file)  # type: ignore[attr-defined]
            task = file, settings.as_json(), settings.resolve(".")
            children = {rank: stack.enter_context(Child(_LEARNER, rank, *task)) for rank in ranks}
        else:
            store = next_stage(torchrun_store())
        secret = secrets.token_hex()
        stack.enter_context(_ordered(settings, store, order | {"secret": secret}))
        _wait_until_ready(store, ranks, children)
        leader = Leader(trainer.loss_module, stepper.gradients)

        def shared(batch: Any, with_actor: bool) -> Any:
            try:
                return leader(batch, with_actor, stepper.updates)
            except RuntimeError as error:
                if "gloo" not in str(error).lower() and not isinstance(error, dist.DistError):
                    raise
                cause = _cause(store, ranks, children, 2) or f"A learner is lost: {error}"
                raise LearnerError(cause) from error

        stepper.share(shared, settings.runtime.learners)
        with joined(store, 0, settings, trainer, secret), leader.leading():
            yield


def _wait_until_ready(store: Any, ranks: range, children: dict[int, Child]) -> None:
    deadline = time.monotonic() + _SECONDS_TO_START
    while late := [rank for rank in ranks if not store.check([f"ready/{rank}"])]:
        if cause := _cause(store, ranks, children, 0):
            raise LearnerError(cause)
        if time.monotonic() > deadline:
            raise LearnerError(f"Learner {late[0]} was not ready after {_SECONDS_TO_START} s")
        time.sleep(0.05)


def _cause(store: Any, ranks: range, children: dict[int, Child], seconds: float) -> str | None:
    for rank in ranks:
        status = None
        with suppress(KeyError, subprocess.TimeoutExpired):
            status = children[rank].wait(seconds)
        with suppress(RuntimeError):  # torchrun's store may have gone too
            if store.check([f"error/{rank}"]):
                return f"Learner {rank} failed: {store.get(f'error/{rank}').decode()}"
        if status is not None:
            return f"Learner {rank} died with status {status}"
    return None
