"""The controller that already runs is the one to beat."""

import numpy as np
import pytest
from support.cli import rlpipe
from support.contest import SPACES, STEPS, Contest, random_log
from support.toy import tiny_pipeline

from rlpipe.config.validation import GateSettings
from rlpipe.control import Readings
from rlpipe.errors import InputError
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationPart, ObservationSpec, Spaces
from rlpipe.stages.promote import promote
from rlpipe.stages.validate import check, simulator_episodes, validate
from rlpipe.text import number
from rlpipe.validation.evidence import Evidence, LogBaseline, Sample
from rlpipe.validation.gate.verdict import judge
from rlpipe.validation.own_controller import OwnController

OWN_CODE = """
import numpy as np

def steady(observation):
    return np.tanh(GAIN * observation)

class Tiring:
    steps = 0

    def __call__(self, observation):
        self.steps += 1
        assert self.steps <= 3, "it was kept for a second episode"
        return steady(observation)

tiring = Tiring()

def make():
    return Tiring()

def wordy(observation):
    return "open"
"""
ENDLESS = """
from support.contest import Follow

class Endless(Follow):
    def step(self, action):
        self.steps = 0
        return super().step(action)
"""


@pytest.fixture
def contest(tmp_path):
    (tmp_path / "own.py").write_text(f"GAIN = 2{OWN_CODE}")
    return Contest(tmp_path)


def expert_log(episodes=200, gain=3):
    table = random_log(episodes)
    table[:, 2] = np.tanh(gain * table[:, 0])
    table[:, 3] = table[:, 0] * table[:, 2]
    return table


def judged(contest, gain, table, *overrides, approve=False):
    run = contest.run("validation.episodes=40", *overrides)
    scores = validate(run, contest.dataset(table=table), contest.candidates(gain))
    return promote(run, scores, approve)


def test_a_first_candidate_must_be_shown_to_beat_the_log(contest):
    table = expert_log()
    worse = judged(contest, 0.3, table)
    assert (worse.outcome, worse.version) == ("refused", None)
    assert "it is clearly worse than the log" in worse.reason
    scores, lead = worse.validation.scores, worse.validation.improvement
    assert scores["baseline"].mean == pytest.approx(table[:, 3].sum() / 200)
    assert lead.mean == pytest.approx(scores["pretrained"].mean / scores["baseline"].mean - 1)
    assert lead.low < lead.mean < lead.high < 0

    assert judged(contest, 3, table).outcome == "refused"
    level = judged(contest, 3, table, "gate.must_beat_baseline=false")
    assert level.promoted
    promised = contest.registry.champion().record.improvement
    assert promised == level.validation.improvement.model_dump()


def test_beating_a_poor_champion_is_not_enough(contest):
    assert judged(contest, 0.1, expert_log(), "gate.baseline=null").promoted
    result = judged(contest, 0.5, expert_log())
    assert {each.name: each.passed for each in result.checks} == {
        "baseline": False,
        "test": True,
        "confirmation": True,
    }
    assert "rollback --to baseline" in result.reason


def test_a_champion_that_a_later_log_outdoes_stays_with_a_warning(contest, caplog):
    assert judged(contest, 0.3, random_log()).promoted
    assert not caplog.text
    again = judged(contest, 0.3, expert_log())
    assert (again.promoted, again.reused) == (True, True)
    assert "clearly worse than the baseline (-" in caplog.text


def test_another_log_or_none_gives_the_same_episodes(contest):
    first = judged(contest, 1, random_log(), "gate.min_return=9").validation.scores["pretrained"]
    second = judged(contest, 1, expert_log(), "gate.min_return=8").validation.scores["pretrained"]
    without = judged(contest, 1, expert_log(), "gate.baseline=null").validation
    assert first == second == without.scores["pretrained"]
    assert without.improvement is None
    assert "baseline" not in without.scores


@pytest.mark.parametrize("name", ["own:steady", "own:Tiring", "own:tiring", "own:make", "file"])
def test_the_user_s_controller_plays_the_candidate_s_seeds(contest, name):
    baseline = f"gate.baseline={contest.policy(2).path if name == 'file' else name}"
    test = contest.validate(2.001, baseline).evidence().test
    np.testing.assert_allclose(test["baseline"].values, test["pretrained"].values, atol=0.01)
    assert "clearly worse than the baseline" in contest.judge(1.5, baseline).reason
    assert contest.judge(4, baseline, "gate.must_beat_baseline=true").promoted


def test_an_edited_controller_is_played_again_and_its_episodes_are_announced(contest):
    baseline = ("gate.baseline=own:steady", "gate.must_beat_baseline=true")
    assert simulator_episodes(contest.run(*baseline), candidates=1) == 4 * 12
    assert not contest.judge(1, *baseline).promoted
    (contest.folder / "own.py").write_text(f"GAIN = 0.1{OWN_CODE}")
    assert contest.judge(1, *baseline).promoted


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ("pid.safetensors", "there is no checkpoint at"),
        ("own:absent", "cannot import own:absent"),
        ("own:wordy", "returned 'open', and the actions are continuous:1"),
        ("own:np.dot", "raised TypeError"),
    ],
)
def test_a_wrong_baseline_is_named_before_training(contest, baseline, message):
    with pytest.raises(InputError, match=message):
        check(contest.run(f"gate.baseline={baseline}"), contest.dataset())


def stepper(controller, position=None):
    state = controller.start(np.zeros((1, 0)))

    def act(observation):
        nonlocal state, position
        action, state, _ = controller.step(state, Readings(np.float32([observation]), position))
        position = None
        return action[0]

    return act


def test_a_controller_gets_names_or_the_environment_s_own_structure():
    action = Action.box((0,), (100,), names=("valve",))
    named = Spaces(observation=ObservationSpec.vector(2, ("temp", "sp")), action=action)
    pid = stepper(OwnController("pid", lambda now: {"valve": 60 * (now["sp"] - now[0])}, named))
    assert [pid(np.float32(row))[0] for row in ([64, 65], [60, 65])] == [60, 100]

    creeping = OwnController("creep", lambda now: now["valve"] + 1, named)
    for act, first in ((stepper(creeping), 51), (stepper(creeping, np.float32([[7]])), 8)):
        assert [act(np.zeros(2))[0] for _ in range(2)] == [first, first + 1]

    parts = (ObservationPart(path=("a", 0), shape=(1,)), ObservationPart(path=("a", 1), shape=(2,)))
    choices = Action.choice(3, start=5)
    nested = Spaces(observation=ObservationSpec(parts=parts), action=choices)
    choose = stepper(OwnController("choose", lambda now: now["a"][-1][1], nested))
    assert choose(np.float32([0, 0, 7])) == [2]
    with pytest.raises(InputError, match="the actions are discrete:3"):
        choose(np.float32([0, 0, 8]))


def one_stretch():
    table = expert_log()
    table[:, 4:6], table[-1, 5] = 0, 1
    return table


def other_units():
    table = random_log(2000)
    table[:, 3] += 10
    return table


def cut_off(table, steps):
    """Each episode's first steps, with no true end."""
    table = table[np.arange(len(table)) % STEPS < steps]
    table[:, 4:6], table[steps - 1 :: steps, 5] = 0, 1
    return table


def two_episodes():
    table = expert_log(2)
    table[:, 3] = [0, 0, 0, 1, 0, 0]
    return table


@pytest.mark.parametrize(
    ("table", "overrides", "why"),
    [
        (one_stretch(), ["env.max_episode_steps=2"], "the log has 1 episode of about 600 steps"),
        (other_units(), [], "the environment pays 0."),
        (two_episodes(), [], "the log has only 2 whole episodes"),
    ],
)
def test_what_cannot_be_compared_waits_for_a_person(contest, table, overrides, why):
    waiting = judged(contest, 1, table, *overrides)
    assert (waiting.outcome, waiting.version) == ("awaiting_approval", None)
    assert f"cannot be compared with the log, since {why}" in waiting.reason
    assert judged(contest, 1, table, *overrides, approve=True).version == 1
    assert judged(contest, 20, table, *overrides).version == 2  # It beat what runs today.


def test_a_log_that_cannot_be_compared_is_named_before_training(contest, caplog):
    check(contest.run("env.max_episode_steps=2"), contest.dataset(table=one_stretch()))
    assert "may not be able to compare with the log" in caplog.text


@pytest.mark.parametrize(("gain", "outcome"), [(0.3, "refused"), (1000, "promoted")])
def test_longer_logged_episodes_count_by_their_first_steps(contest, gain, outcome):
    table = expert_log(gain=1)
    result = judged(contest, gain, table, "env.max_episode_steps=2")
    assert result.outcome == outcome
    assert result.validation.scores["baseline"].mean == pytest.approx(
        cut_off(table, 2)[:, 3].sum() / 200
    )


@pytest.mark.parametrize(("gain", "outcome"), [(0.9, "refused"), (1000, "promoted")])
def test_shorter_logged_episodes_are_compared_over_the_common_length(contest, gain, outcome):
    """Over its six steps even the poorer policy earns more than the log does in three."""
    table = cut_off(expert_log(gain=1), 3)
    (contest.folder / "endless.py").write_text(ENDLESS)
    result = judged(contest, gain, table, "env={factory: 'endless:Endless', max_episode_steps: 6}")
    scores = result.validation
    assert (result.outcome, scores.compared_steps) == (outcome, 3)
    assert scores.compared.mean == pytest.approx(scores.scores["pretrained"].mean / 2, rel=0.2)
    lead = scores.compared.mean - table[:, 3].sum() / 200
    assert scores.differences["baseline"].mean == pytest.approx(lead, abs=1e-5)
    assert "first 3 steps" in result.reason


def test_the_figure_that_is_shown_is_the_one_that_decided(contest):
    table = expert_log(43)
    result = judged(contest, 3, table)
    shown = result.validation.differences["baseline"].mean
    assert shown == pytest.approx(
        result.validation.scores["pretrained"].mean - table[:, 3].sum(dtype=float) / 43
    )
    assert number(abs(shown)) in result.checks[0].finding


def test_a_table_s_last_rewards_count_although_they_give_no_transition(tmp_path):
    random = np.random.default_rng(0).uniform(-1, 1, (30 * STEPS, 2))
    rows = [f"{row // STEPS},{x},{u},{x * u}" for row, (x, u) in enumerate(random)]
    (tmp_path / "log.csv").write_text("\n".join(["episode,obs,action,reward", *rows]))
    contest, limit = Contest(tmp_path), f"--set=env.max_episode_steps={STEPS}"
    scores = rlpipe("validate", contest.file, limit, "--from", contest.policy(1).path, "--json")
    logged = rlpipe("ingest", contest.file, limit, "--json").json
    assert logged["transitions"] == 30 * (STEPS - 1)
    assert scores.json["scores"]["baseline"]["mean"] == pytest.approx(logged["mean_return"])
    assert scores.json["trusted"]


def first_promotions(candidate, must_beat):
    random, passed = np.random.default_rng(0), []
    for _ in range(300):
        test, confirmation = (
            {"new": Sample(values=random.normal(candidate, 5, 20))} for _ in range(2)
        )
        log = LogBaseline(returns=random.normal(100, 5, 30))
        evidence = Evidence(
            method="rollout", candidate="new", test=test, confirmation=confirmation, log=log
        )
        passed.append(judge(evidence, GateSettings(must_beat_baseline=must_beat)).passed)
    return np.mean(passed)


def test_how_often_a_first_candidate_is_promoted():
    assert first_promotions(90, must_beat=False) < 0.01
    assert first_promotions(100, must_beat=False) > 0.95
    assert first_promotions(100, must_beat=None) < 0.02
    assert first_promotions(110, must_beat=None) > 0.95


def test_two_logged_episodes_refuse_a_policy_that_is_far_below_them():
    test = {"new": Sample(values=np.linspace(80, 88, 100))}
    log = LogBaseline(returns=[1100, 1778])
    evidence = Evidence(method="rollout", candidate="new", test=test, log=log)
    assert not judge(evidence, GateSettings()).passed


@pytest.mark.parametrize("baseline", ["log", None])
def test_a_policy_wrecked_by_its_learning_rate_is_named_and_refused(tmp_path, baseline):
    pretrain = {"steps": 300, "learning_rate": 10, "eval_interval": 0}
    finetune = {"frames": 20, "eval_interval": 0}
    file = tiny_pipeline(
        tmp_path, pretrain=pretrain, finetune=finetune, gate={"baseline": baseline}
    )
    verdict = rlpipe("run", file, "--json").json["promote"]
    assert verdict["outcome"] == "refused"
    assert "training broke (the actor got no gradient, and the actor is satu" in verdict["reason"]


def test_full_force_alone_refuses_nothing(contest):
    assert contest.judge(1e6).promoted
    assert "may have broken (the actor is saturated" in contest.judge(-1e6).reason


@pytest.mark.parametrize(
    ("overrides", "notice"),
    [
        (["env=null", "gate.min_return=0"], "gate.min_return will not apply"),
        (["env=null", "limits={observation: {max: 1}}"], "cannot check the limits of observation"),
        (["gate.promote_on_estimate=true"], "gate.promote_on_estimate will not apply"),
        (["gate={baseline: null, must_beat_baseline: true}"], "there is no baseline"),
        (["env.max_episode_steps=20"], ""),
        (["env=null", "gate.promote_on_estimate=true"], "will not apply: fitted Q evaluation"),
        (["gate.min_return=0"], ""),
    ],
)
def test_a_setting_that_cannot_apply_is_said_before_training(contest, caplog, overrides, notice):
    check(contest.run(*overrides), contest.dataset())
    assert notice in caplog.text
    assert bool(notice) == bool(caplog.text)


@pytest.mark.parametrize(
    ("logged", "limit", "finding"),
    [
        (1.0, 1.0, "stayed within its limits"),
        (0.5, 0.5, "of the time, against 0% for the log"),
        (9.0, 0.5, "of the time, against 100% for the log"),
    ],
)
def test_a_reading_may_leave_its_limits_no_more_than_under_the_baseline(
    contest, logged, limit, finding
):
    table = random_log()
    table[:, 1] = logged
    result = judged(contest, 1, table, f"limits={{observation: {{max: {limit}}}}}")
    limits = next(each for each in result.checks if each.name.startswith("limits."))
    assert finding in limits.finding
    assert result.promoted == limits.passed == (logged != 0.5)
    assert result.validation.evidence().plant.stretches[0].trends[0].limits == [limit]


def test_a_baseline_of_another_task_is_refused(contest):
    wide = SPACES.model_copy(update={"observation": ObservationSpec.vector(2)})
    with pytest.raises(InputError, match=r"gate\.baseline does not fit"):
        check(contest.run(f"gate.baseline={contest.policy(1, wide).path}"), contest.dataset())
