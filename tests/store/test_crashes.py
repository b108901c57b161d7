"""A small pipeline, broken at every change that it makes to its store, or run twice at once."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import sys

import pytest
from support.crashes import PowerCuts, before_each_change, outcome
from support.toy import tiny_pipeline, write_log

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.errors import StoreError
from rlpipe.pipeline import after_ingest, run_of
from rlpipe.stages.ingest import ingest
from rlpipe.store.registry import Registry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds open files in /proc")


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Two checkpoints in pretraining, and in fine-tuning enough for one to be rotated out."""
    folder = tmp_path_factory.mktemp("crashes")
    write_log(folder / "log.hdf5", episodes=10)
    return tiny_pipeline(
        folder,
        pretrain={"steps": 2, "eval_interval": 1, "eval_episodes": 1},
        finetune={"frames": 4, "eval_interval": 0, "critic_warmup": 1},
        validation={"episodes": 4},
        gate={"baseline": None},
        runtime={"checkpoint_seconds": 0, "threads": 1},
    )


@pytest.fixture(scope="module")
def unbroken(pipeline):
    assert run(pipeline, pipeline.parent / "unbroken").promote.promoted
    return outcome(pipeline.parent / "unbroken")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """The tests see each sync and act out its effect, so the real one is only time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def run(pipeline, store):
    return rlpipe.run(pipeline, overrides=[f"store={store}"])


def test_a_power_cut_at_any_moment(pipeline, unbroken, tmp_path, caplog):
    store = tmp_path / "store"
    store.mkdir()
    cuts = PowerCuts(store, tmp_path / "wrecks", random.Random(0))
    with before_each_change(store, cuts):
        run(pipeline, store)
    resumed = set()
    for wreck, moment in cuts.wrecks.items():
        result = run(pipeline, wreck)
        assert outcome(wreck) == unbroken, moment
        assert "damaged" not in caplog.text, moment
        resumed.add((result.pretrain.resumed_from, result.finetune.resumed_from))
    assert resumed >= {(1, None), (2, None), *((None, frame) for frame in range(1, 5))}
    print(f"{cuts.moments} moments, {len(cuts.wrecks)} different wrecks")


def test_an_error_from_any_write_sync_or_rename(pipeline, unbroken, tmp_path):
    store, errors, failed = tmp_path / "store", random.Random(0), []

    def fail_at(number):
        changes = itertools.count()

        def listener(kind, path):
            if kind in ("write", "sync", "rename") and next(changes) == number:
                failed.append(f"{kind} {path}")
                code = errors.choice([errno.ENOSPC, errno.EIO, errno.EROFS])
                raise OSError(code, os.strerror(code), str(path))

        return listener

    for number in itertools.count():
        with before_each_change(store, fail_at(number)):
            try:
                run(pipeline, store)
            except StoreError:  # and no other kind: it is the one that explains itself
                run(pipeline, store)
        assert outcome(store) == unbroken, failed[-1]
        shutil.rmtree(store)
        if len(failed) == number:
            break
    assert {moment.split()[0] for moment in failed} == {"write", "sync", "rename"}
    print(f"{len(failed)} failures")


def at_once(pipeline, store, *overrides):
    """Each in its own process, and without the queue that `rlpipe run` keeps for one name."""
    context = multiprocessing.get_context("fork")
    barrier, answers = context.Barrier(len(overrides)), context.Queue()

    def work(override):
        one = run_of(load_pipeline(pipeline, [f"store={store}", override]))

        def together(name, stage, *inputs):
            barrier.wait(120)
            return stage(*inputs)

        result = after_ingest(one, together("ingest", lambda: ingest(one)), together)
        stages = {name: getattr(result, name) for name in ("ingest", "pretrain", "finetune")}
        answers.put(([name for name in stages if not stages[name].reused], result.promote.reason))

    children = [context.Process(target=work, args=[override]) for override in overrides]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * len(children)
    return zip(*(answers.get() for _ in children), strict=True)


def test_two_runs_at_once_do_the_work_once(pipeline, unbroken, tmp_path):
    computed, _ = at_once(pipeline, tmp_path, "seed=0", "seed=0")
    assert sorted(itertools.chain(*computed)) == ["finetune", "ingest", "pretrain"]
    assert outcome(tmp_path) == unbroken


def test_promotions_at_once_lose_no_record(pipeline, unbroken, store):
    _, reasons = at_once(pipeline, store.location, "seed=1", "seed=2", "seed=3")
    first, *later = history = Registry(store, "toy").read().history
    assert sorted(entry.reason for entry in history) == sorted(reasons)
    assert (first.event, first.verdict.against) == ("promoted", None)
    assert [entry.verdict.against for entry in later] == [entry.champion for entry in history[:-1]]
