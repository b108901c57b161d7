"""A person approves the weights that they read about."""

import re
import shutil
from pathlib import Path

import pytest
from support.cli import rlpipe
from support.toy import tiny_pipeline, write_log

# Half an episode of the environment is longer than the log's, so every candidate waits.
LONGER = """
from toy_line import Line

class Longer(Line):
    def step(self, action):
        return *super().step(action)[:3], self.age == 25, {}
"""


@pytest.fixture(scope="module")
def two_ticks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("approval")
    (folder / "longer.py").write_text(LONGER)
    file = tiny_pipeline(
        folder,
        env={"factory": "longer:Longer"},
        data={"path": "*.hdf5", "settle_seconds": 0},
        pretrain={"steps": 5, "eval_interval": 0},
        finetune=None,
        validation={"episodes": 3},
        gate={"must_beat_baseline": None},
    )
    first = rlpipe("retrain", file, "--json").json
    write_log(folder / "later.hdf5", episodes=3, seed=1)
    return folder, first, rlpipe("retrain", file, "--json").json


@pytest.fixture
def file(two_ticks, tmp_path):
    return shutil.copytree(two_ticks[0], tmp_path / "copy") / "pipeline.yaml"


def test_the_report_s_command_approves_its_own_candidate(two_ticks, file):
    _, first, second = two_ticks
    assert first["promote"]["outcome"] == second["promote"]["outcome"] == "awaiting_approval"
    report = Path(first["report"]).read_text()
    options = re.search(r"rlpipe promote PIPELINE (--approve --candidate \w+)", report)[1].split()
    approved = rlpipe("promote", file, *options, "--json").json
    assert approved["candidate_id"] == first["promote"]["candidate_id"]
    assert Path(approved["policy"]).read_bytes() == Path(first["validate"]["policy"]).read_bytes()
    assert rlpipe("promote", file, *options, "--json").json["reused"]


def test_a_bare_approval_is_refused_when_two_have_waited(two_ticks, file):
    outcome = rlpipe("promote", file, "--approve")
    assert outcome.status == 2
    assert all(tick["promote"]["candidate_id"] in outcome.err for tick in two_ticks[1:])
    assert rlpipe("policies", file, "--json").json["champion"] is None


def test_an_id_must_be_the_candidate_s(two_ticks, file):
    _, first, second = two_ticks
    assert "no candidate 123" in rlpipe("promote", file, "--approve", "--candidate=123").err
    mixed = [
        f"--candidate={first['promote']['candidate_id']}",
        "--from",
        second["validate"]["policy"],
    ]
    assert rlpipe("promote", file, "--approve", *mixed).status == 2
