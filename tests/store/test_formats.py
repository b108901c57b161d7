"""Stores that released versions wrote (see scripts/make_store_fixture.py) still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlpipe
from rlpipe.data.dataset import Dataset
from rlpipe.language.corpus import read_corpus
from rlpipe.store.checkpoints import Checkpoints
from rlpipe.store.gc import collect
from rlpipe.store.registry import Registry
from rlpipe.store.runs import list_runs
from rlpipe.store.store import open_store

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=sorted(each.name for each in FIXTURES.glob("[0-9]*")))
def release(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "release")


def test_its_champion_gives_the_same_actions(release):
    expected = json.loads((release / "expected.json").read_text())
    champion = Registry(open_store(str(release / "store")), "toy").champion()
    actions = rlpipe.load_policy(champion.policy)(np.array(expected["observations"]))
    # Not to the bit, since another processor may add in another order.
    np.testing.assert_allclose(actions, expected["actions"], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("name", "rows"), [("relay", 60), ("words", 336)])
def test_its_team_and_its_language_model_answer_the_same(release, name, rows):
    store = open_store(str(release / "store"))
    champion = Registry(store, name).champion()
    policy = rlpipe.load_policy(champion.policy)
    cases = json.loads((release / "expected.json").read_text())[name]
    assert [[given, policy(given)] for given, _ in cases] == cases
    dataset = store.get(champion.record.dataset).path
    assert len(read_corpus(dataset) if name == "words" else Dataset(dataset).table) == rows


def test_its_artifacts_runs_and_checkpoint_are_read(release, caplog):
    store = open_store(str(release / "store"))
    failed, done = list_runs(store, "toy")
    assert (failed.state, done.state, done.promoted_version) == ("failed", "done", 1)
    artifacts = {name: store.get(done.stages[name].artifact) for name in ("ingest", "finetune")}
    assert len(Dataset(artifacts["ingest"].path).table) == 100
    assert len(Dataset(artifacts["finetune"].path / "frames").table) == 20
    (unfinished,) = collect(store, keep_days=0, keep_runs=0).frames_kept
    assert Checkpoints(store, unfinished.key).latest().step == 14
    assert all(map(store.get, Registry(store, "toy").champion().record.lineage))
    assert caplog.text == ""
