import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.contest import Contest

from rlpipe.stages.promote import promote
from rlpipe.store.documents import checksum


@pytest.fixture
def contest(tmp_path):
    return Contest(tmp_path)


def events(contest):
    return [entry.event for entry in contest.registry.read().history]


def test_a_better_policy_replaces_the_champion_and_a_worse_one_leaves_it(contest):
    first = contest.judge(1)
    assert (first.promoted, first.version, first.reused) == (True, 1, False)
    assert "11.7% of episodes could have gone unseen" in first.reason
    better = contest.judge((0.5, 4))
    assert (better.promoted, better.version, better.candidate) == (True, 2, "finetuned")
    pointer = Path(better.path, "champion.json")
    before = pointer.read_bytes()

    worse = contest.judge(0.1)
    assert (worse.promoted, worse.version, worse.policy) == (False, 2, better.policy)
    assert "below the champion" in worse.reason
    assert pointer.read_bytes() == before
    named = json.loads(before)
    assert named["version"] == 2
    assert checksum(pointer.parent / named["files"]["policy"]) == named["checksums"]["policy"]
    assert named["checksums"]["policy"] == contest.policy(4).content


def test_a_first_candidate_below_the_threshold_leaves_no_champion(contest):
    result = contest.judge(1, "gate.min_return=50")
    assert (result.promoted, result.version, result.policy) == (False, None, None)
    assert "below min_return of 50" in result.reason
    assert not Path(result.path, "champion.json").exists()


@pytest.mark.parametrize("gain", [4, 0.1])
def test_running_again_gives_the_recorded_verdict(contest, gain):
    contest.judge(1)
    first, second = contest.judge(gain), contest.judge(gain)
    assert second.reused
    assert second.validation.reused
    assert (second.promoted, second.reason) == (first.promoted, first.reason)
    assert len(events(contest)) == 2


def test_a_reused_verdict_imports_nothing_slow(tmp_path):
    contest, env = Contest(tmp_path), "env={factory: 'light:Light'}"
    (tmp_path / "light.py").write_text(
        "def Light():\n    from support.contest import Follow\n    return Follow()\n"
    )
    contest.judge(1, env)
    contest.judge(4, env)
    policy = contest.policy(4)
    script = f"""
import sys
from pathlib import Path
from rlpipe.config.load import load_pipeline
from rlpipe.stages import base, promote, validate
from rlpipe.store.store import open_store
run = base.Run(load_pipeline("pipeline.yaml", [{env!r}]), open_store("runs"))
policy = base.PolicyRef(Path({str(policy.path)!r}), {policy.content!r}, {policy.origin!r})
dataset = run.store.get({contest.dataset().reference!r})
result = promote.promote(run, validate.validate(run, dataset, {{"pretrained": policy}}))
print(result.reused, result.validation.reused, {{"torch", "scipy", "pandas"}} & set(sys.modules))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.strip() == "True True set()"


def test_a_changed_gate_judges_the_same_episodes(contest):
    contest.judge(1)
    strict = contest.judge(4, "gate.min_improvement=10")
    lenient = contest.judge(4)
    again = contest.judge(4, "gate.min_return=50")
    assert [result.promoted for result in (strict, lenient, again)] == [False, True, False]
    assert lenient.validation.reused
    assert again.validation.reused
    assert "champion already (version 2)" in again.reason


def test_refused_weights_get_no_second_chance_beside_another_partner(contest):
    contest.judge(1)
    first = contest.judge((4, -1), "gate.min_improvement=10")
    second = contest.judge((4, -2), "gate.min_improvement=10")
    assert second.reason == first.reason
    assert events(contest) == ["promoted", "refused"]


def test_the_champion_as_a_new_run_s_candidate_is_no_promotion(contest):
    contest.judge(4)
    result = contest.judge((4, 0.1))
    assert not result.promoted
    assert "champion already" in result.reason
    assert contest.judge((4, 0.1)).reused


def test_an_old_run_does_not_bring_back_a_replaced_version(contest):
    contest.judge(1)
    contest.judge(4)
    result = contest.judge(1)
    assert (result.promoted, result.version) == (False, 2)
    assert "version 1, which has since been replaced" in result.reason


@pytest.mark.parametrize(("late", "promoted"), [(2, False), (50, True)])
def test_a_champion_that_changed_since_validation_is_played_too(contest, late, promoted):
    contest.judge(0.5)
    validation = contest.validate(late)
    contest.judge(3)
    result = promote(contest.run(), validation)
    assert result.promoted == promoted
    assert result.validation.champion_version == 2
    assert result.validation.scores["pretrained"] == validation.scores["pretrained"]
    assert contest.judge(late).reused


def test_promotions_at_once_are_all_recorded_and_the_best_wins(contest):
    validations = [contest.validate(gain) for gain in (0.3, 20, 1, 2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda validation: promote(contest.run(), validation), validations))
    assert len(events(contest)) == 4
    champion = contest.registry.champion()
    assert champion.record.weights == contest.policy(20).content
    pointer = json.loads((contest.folder / "runs/follow/champion.json").read_text())
    assert pointer["version"] == champion.record.number


@pytest.mark.parametrize("gate", ["gate.confidence=0.95", "gate.confidence=0.6"])
def test_rolled_back_weights_are_not_promoted_again(contest, gate):
    contest.judge(1)
    contest.judge(4)
    contest.registry.rollback()
    result = contest.judge(4, gate)
    assert (result.promoted, result.version) == (False, 1)
    assert "version 2, which was rolled back" in result.reason


def test_losing_to_a_version_since_rolled_back_does_not_bind(contest):
    contest.judge(0.5)
    contest.judge(20)
    assert not contest.judge(2).promoted
    contest.registry.rollback()
    assert contest.judge(2).version == 3


def test_a_hold_delays_a_promotion_until_it_is_released(contest):
    contest.judge(1)
    contest.registry.set_hold(True)
    held = contest.judge(4, approve=True)
    assert (held.outcome, held.version) == ("held", 1)
    assert contest.judge(4).reused
    contest.registry.set_hold(False)
    released = contest.judge(4)
    assert released.promoted
    assert released.validation.reused
    assert events(contest) == ["promoted", "hold", "held", "release", "promoted"]


def test_a_scenario_in_which_the_candidate_is_worse_stops_it(contest):
    contest.judge(1)
    result = contest.judge(4, "validation.scenarios={mirror: {kwargs: {sign: -1}}}")
    assert "in scenario 'mirror' it is worse than the champion" in result.reason
    assert result.validation.scenarios["mirror"]["pretrained"].mean < 0


def test_a_scenario_has_its_own_floor(contest):
    scenario = "validation.scenarios={weak: {kwargs: {sign: 0.1}%s}}"
    assert not contest.judge(4, "gate.min_return=0.8", scenario % "").promoted
    passed = contest.judge(4, "gate.min_return=0.8", scenario % ", min_return: -1")
    assert passed.promoted
    assert passed.validation.reused
