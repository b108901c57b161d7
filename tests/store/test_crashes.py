"""A small pipeline, broken at every change that it makes to its store, or run twice at once."""

import errno
import itertools
import multiprocessing
import os
import random
import shutil
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
from support.crashes import PowerCuts, artifacts, before_each_change, outcome
from support.toy import tiny_pipeline, write_log

from rlpipe.config.load import load_pipeline
from rlpipe.errors import StoreError
from rlpipe.operations.run import run_pipeline
from rlpipe.pipeline import after_ingest, run_of
from rlpipe.stages.ingest import ingest
from rlpipe.store.registry import Registry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds open files in /proc")
STAGES = ("ingest", "pretrain", "finetune", "validate", "promote")


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Two checkpoints in pretraining, and in fine-tuning enough for one to be rotated out."""
    folder = tmp_path_factory.mktemp("crashes")
    write_log(folder / "log.hdf5", episodes=10)
    return tiny_pipeline(
        folder,
        env={"factory": "support.toy:Line"},
        pretrain={"steps": 2, "eval_interval": 1, "eval_episodes": 1},
        finetune={"frames": 4, "eval_interval": 0, "critic_warmup": 1},
        validation={"episodes": 4},
        gate={"baseline": None},
        runtime={"checkpoint_seconds": 0, "threads": 1},
    )


@pytest.fixture(scope="module")
def unbroken(pipeline):
    assert run(pipeline, pipeline.parent / "unbroken")["promote"].promoted
    return outcome(pipeline.parent / "unbroken")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """The tests see each sync and act out its effect, so the real one is only time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Enough(Exception):
    pass


def run(pipeline, store, last="promote", before=lambda stage: None):
    """It ends with the stage `last`, since those after a broken one begin as in any other run."""
    results = {}

    def runner(stage, work, *inputs):
        before(stage)
        if last in results:
            raise Enough
        results[stage] = work(*inputs)
        return results[stage]

    with suppress(Enough):
        run_pipeline(replace(run_of(load_pipeline(pipeline, [f"store={store}"])), runner=runner))
    return results


def is_whole(store, last, unbroken):
    if last == "promote":
        return outcome(store) == unbroken
    done, made = STAGES[: STAGES.index(last) + 1], unbroken["artifacts"]
    return artifacts(store) == {key: files for key, files in made.items() if key.startswith(done)}


def test_a_power_cut_at_any_moment(pipeline, unbroken, tmp_path, caplog):
    store, since = tmp_path / "store", {}
    store.mkdir()
    cuts = PowerCuts(store, tmp_path / "wrecks", random.Random(0))
    with before_each_change(store, cuts):
        run(pipeline, store, before=lambda stage: since.update({len(cuts.wrecks): stage}))
    resumed, stage = set(), "ingest"
    for number, (wreck, moment) in enumerate(cuts.wrecks.items()):
        stage = since.get(number, stage)
        result = run(pipeline, wreck, stage)[stage]
        assert is_whole(wreck, stage, unbroken), moment
        assert "damaged" not in caplog.text, moment
        resumed.add((stage, getattr(result, "resumed_from", None)))
    assert resumed >= {("pretrain", 1), ("pretrain", 2), *(("finetune", n) for n in range(1, 5))}
    assert {stage for stage, _ in resumed} == set(STAGES)


@pytest.mark.parametrize("stage", STAGES)
def test_an_error_from_any_write_sync_or_rename(pipeline, unbroken, tmp_path, stage):
    start, store, errors, failed = tmp_path / "start", tmp_path / "store", random.Random(0), []
    start.mkdir()
    if stage != "ingest":
        run(pipeline, start, STAGES[STAGES.index(stage) - 1])

    def run_failing_at(number):
        changes, begun = itertools.count(), ["ingest"]

        def listener(kind, path):
            counts = begun[-1] == stage and kind in ("write", "sync", "rename")
            if counts and next(changes) == number:
                failed.append(f"{kind} {path}")
                code = errors.choice([errno.ENOSPC, errno.EIO, errno.EROFS])
                raise OSError(code, os.strerror(code), str(path))

        with before_each_change(store, listener):
            run(pipeline, store, stage, begun.append)

    for number in itertools.count():
        shutil.copytree(start, store)
        try:
            run_failing_at(number)
        except StoreError:  # and no other kind: it is the one that explains itself
            run(pipeline, store, stage)
        assert is_whole(store, stage, unbroken), failed[-1]
        shutil.rmtree(store)
        if len(failed) == number:
            break
    assert {moment.split()[0] for moment in failed} == {"write", "sync", "rename"}


def at_once(pipeline, store, *overrides):
    """Each in its own process, and without the queue that `rlpipe run` keeps for one name."""
    context = multiprocessing.get_context("fork")
    barrier, answers = context.Barrier(len(overrides)), context.Queue()

    def work(override):
        one = run_of(load_pipeline(pipeline, [f"store={store}", override]))

        def together(name, stage, *inputs):
            barrier.wait(120)
            return stage(*inputs)

        one = replace(one, runner=together)
        result = after_ingest(one, one.step("ingest", ingest))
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
