"""The champion is compared as it would be served."""

import pytest
from support.cli import rlpipe
from support.contest import STEPS, Contest
from support.own_code import install
from support.toy import tiny_pipeline

from rlpipe.validation.rollouts import Rollouts


def test_a_champion_runs_as_it_was_stored_when_the_factory_changes(tmp_path):
    file = tiny_pipeline(
        install(tmp_path),
        network={"factory": "own_code:network"},
        pretrain={"steps": 5, "eval_interval": 0},
        finetune=None,
        validation={"episodes": 4},
        gate={"baseline": None},
    )
    assert rlpipe("retrain", file, "--json").json["promote"]["promoted"]
    tick = rlpipe("retrain", file, "--set=network.factory=own_code:wider", "--json").json
    assert tick["validate"]["scores"].keys() == {"pretrained", "champion"}


def test_a_start_that_the_guard_gives_back_is_validated_once(tmp_path, monkeypatch):
    rounds, score = [], Rollouts.score

    def watched(self, policy, round_, *rest):
        rounds.append(round_)
        return score(self, policy, round_, *rest)

    monkeypatch.setattr(Rollouts, "score", watched)
    brief = {"pretrain": {"steps": 5}, "finetune": {"frames": 10}, "validation": {"episodes": 3}}
    result = rlpipe("run", tiny_pipeline(tmp_path, **brief), "--json").json
    assert "acts as the start did" in result["finetune"]["warnings"][0]
    assert (rounds, result["validate"]["candidate"]) == (["test"], "pretrained")


def test_the_file_s_limits_hold_for_whoever_is_compared(tmp_path):
    """Unbound, the champion's full force would beat any policy that keeps to the limits."""
    contest = Contest(tmp_path)
    assert contest.judge(1000).promoted
    tight = ["limits={'action[0]': {min: -0.1, max: 0.1}}", "validation.info={cost: sum}"]
    scores = contest.validate(2, *tight, f"gate.baseline={contest.policy(900).path}").scores
    for rival in ("champion", "baseline"):
        assert scores[rival].info["cost"].mean == pytest.approx(0.1 * STEPS, rel=0.05)


def test_training_starts_anew_when_the_champion_s_factory_is_edited(tmp_path):
    file = tiny_pipeline(
        install(tmp_path),
        network={"factory": "own_code:network"},
        pretrain={"steps": 5, "eval_interval": 0},
        finetune={"from": "champion", "frames": 10, "eval_interval": 0},
        validation={"episodes": 2},
        gate={"baseline": None},
    )
    assert rlpipe("retrain", file, "--json").json["promote"]["promoted"]
    assert rlpipe("run", file, "--dry-run", "--json").json["pretrain"] is None
    code = tmp_path / "own_code.py"
    code.write_text(code.read_text().replace("24", "124"))
    tick = rlpipe("retrain", file, "--json").json
    assert not tick["pretrain"]["reused"]
    assert "champion" in tick["validate"]["scores"]
