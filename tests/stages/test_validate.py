import numpy as np
import pytest
from support.contest import SPACES, STEPS, Contest, random_log, write_policy

from rlpipe.data.dataset import write_dataset
from rlpipe.errors import InputError
from rlpipe.pipeline import train
from rlpipe.spaces.specs import ObservationSpec
from rlpipe.stages.promote import promote
from rlpipe.stages.validate import check, find, simulator_episodes, validate
from rlpipe.store.artifact import Recipe
from rlpipe.validation.rollouts import reset_seeds


@pytest.fixture
def contest(tmp_path):
    return Contest(tmp_path)


def test_the_better_policy_is_the_candidate(contest):
    assert contest.validate((0.5, 3)).candidate == "finetuned"
    assert contest.validate((3, 0.5)).candidate == "pretrained"


def test_scores_match_the_known_return(contest):
    # With a huge gain the action is the sign, which earns E|x| = 1/2 a step.
    score = contest.validate(1000, "validation.episodes=200").scores["pretrained"]
    assert score.low < STEPS / 2 < score.high
    assert score.high - score.low < 0.2
    assert score.worst_tenth < score.low
    assert score.episodes == 200


def test_everyone_plays_the_same_seeds_and_no_round_repeats_another(contest):
    contest.judge(1)
    evidence = contest.validate((1.001, 1.1)).evidence()
    assert list(evidence.test) == ["pretrained", "finetuned", "champion"]
    twins = [evidence.test[name].values for name in ("pretrained", "champion")]
    np.testing.assert_allclose(*twins, atol=0.01)
    rounds = (evidence.selection, evidence.test, evidence.confirmation)
    assert len({value for scores in rounds for value in scores["finetuned"].values}) == 3 * 12


def test_seeds_change_with_the_candidates_and_for_a_sweep(contest):
    contest.judge(1)
    first, second = (contest.validate(gain).evidence().test["champion"] for gain in (2, 3))
    assert not set(first.values) & set(second.values)
    ranked = contest.validate(2, purpose="sweep")
    assert list(ranked.scores) == ["pretrained"]
    assert ranked.scores["pretrained"].mean != contest.validate(2).scores["pretrained"].mean


def test_seeds_are_odd_distinct_and_only_added_to():
    seeds = [reset_seeds("x", purpose, 30_000) for purpose in ("selection", "test", "confirmation")]
    everything = np.concatenate(seeds)
    assert len(set(everything)) == 90_000
    assert (everything % 2 == 1).all()
    assert everything.max() < 2**31
    assert reset_seeds("x", "test", 5) == seeds[1][:5]


def test_find_builds_nothing(contest):
    arguments = (contest.run(), contest.dataset(), contest.candidates(1))
    assert find(*arguments) is None
    built = validate(*arguments)
    assert find(*arguments).scores == built.scores


def test_info_is_the_last_value_or_the_sum(contest):
    info = contest.validate(1e6, "validation.info={cost: sum, finished: last}")
    means = {key: score.mean for key, score in info.scores["pretrained"].info.items()}
    assert means == pytest.approx({"cost": STEPS, "finished": 1})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("validation.info={kost: sum}", "names 'kost', but no step"),
        ("gate.info={cost: {max: 1}}", "Add `cost: last` or `cost: sum` to validation.info"),
        ("gate.return_bounds=[3, 1]", "first number should be below"),
        ("gate.info={cost: {}}", "give `min`, `max` or both"),
    ],
)
def test_wrong_settings_are_named(contest, override, message):
    with pytest.raises(InputError, match=message):
        contest.validate(1, override)


def test_a_wrong_scenario_is_caught_before_training(contest):
    run = contest.run("validation.scenarios={windy: {kwargs: {wind: 3}}}")
    with pytest.raises(InputError, match=r"(?s)scenarios\.windy.*wind"):
        train(run, contest.dataset())
    assert run.store.keys("_work/pretrain") == []


def test_normalised_scores_need_no_new_episodes(contest):
    plain = contest.validate(1).scores["pretrained"]
    scaled = contest.validate(1, "validation.reference=[-1, 3]")
    assert plain.normalized is None
    assert scaled.reused
    assert scaled.scores["pretrained"].normalized.mean == pytest.approx(25 * (plain.mean + 1))


def test_the_episodes_played_are_those_announced(contest):
    contest.judge(1)
    run, seen = contest.run("validation.scenarios={weak: {kwargs: {sign: 0.5}}}"), []
    run = type(run)(run.settings, run.store, lambda task, *counts: seen.append(counts[:2]))
    validate(run, contest.dataset(), contest.candidates((2, 3)))
    total = simulator_episodes(run, candidates=2)
    assert seen == [(done, total) for done in range(1, total + 1)]


def test_a_champion_with_other_spaces_is_refused(contest):
    contest.judge(1)
    wide = SPACES.model_copy(update={"observation": ObservationSpec.vector(2)})
    dataset = contest.dataset(wide, np.ones((4, 8), np.float32))
    with pytest.raises(InputError, match=r"another task: observations are 1 values.*`name`"):
        validate(contest.run(), dataset, {"pretrained": contest.policy(1, wide)})


def test_a_champion_of_another_environment_is_refused(contest, monkeypatch):
    from gymnasium.envs.registration import EnvSpec, registry

    for name in ("Follow-v0", "Follow-v1", "Lookalike-v0"):
        monkeypatch.setitem(registry, name, EnvSpec(name, "support.contest:Follow"))
    promote(contest.run("env=Follow-v0"), contest.validate(1, "env=Follow-v0"))
    assert "champion" in contest.validate(2, "env=Follow-v1").scores
    with pytest.raises(InputError, match="validated on Follow, and this pipeline runs Lookalike"):
        check(contest.run("env=Lookalike-v0"), contest.dataset())


def test_a_champion_with_another_period_is_from_another_task(contest):
    run = contest.run()

    def logged_every(period):
        def make(workspace):
            write_dataset(workspace.out, SPACES, random_log())
            return {"period": period}

        return run.store.build(Recipe("ingest", {"period": period}), make)[0]

    assert promote(run, validate(run, logged_every(60), contest.candidates(1))).promoted
    check(run, logged_every(61))
    with pytest.raises(InputError, match=r"another task: it acts once in 60 s, .* is 300 s"):
        check(run, logged_every(300))
    with pytest.raises(InputError, match=r"`env\.frame_skip` at 1, and this pipeline at 3"):
        check(contest.run("env.frame_skip=3"), logged_every(60))
    contest.registry.rollback("baseline")
    check(run, logged_every(300))

    each_minute = SPACES.model_copy(update={"action": SPACES.action.changed(period=60)})
    write_policy(contest.folder / "old.safetensors", 1, each_minute)
    check(contest.run("gate.baseline=old.safetensors"), logged_every(60))
    with pytest.raises(InputError, match=r"gate\.baseline does not fit .* acts once in 60 s"):
        check(contest.run("gate.baseline=old.safetensors"), logged_every(300))


def test_the_result_names_the_gate_s_choice(contest):
    assert contest.validate((3, 0.5)).policy == str(contest.policy(3).path)
