from itertools import repeat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_1samp
from support.quick import Quick
from support.toy import Line, doors_pipeline, tiny_pipeline
from support.training import Toy

from rlpipe.algorithms.guard.anchor import early_states
from rlpipe.algorithms.guard.evidence import FALSE_ALARM, FALSE_PASS, MARGIN, passes, regressed
from rlpipe.config.control import NetworkSettings
from rlpipe.policy.discrete import ChoiceActor
from rlpipe.training.experience.batch import Batch
from rlpipe.training.experience.driver import Episode

FEW_UPDATES = {"updates_per_frame": 0.1}


@pytest.fixture
def can_fail():
    return False


@pytest.fixture
def report(tmp_path, can_fail):
    """Tells the guard a return, of 15 episodes in all. The networks' spreads stand for them."""
    guard = {"radius": 0.1, "loosen": 2, "tighten": 0.5, "can_fail": can_fail}
    toy = Quick(tmp_path, pretrain={"steps": 1}, finetune={"guard": guard, "frames": 150})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        loss, guard = trainer.loss_module, trainer.module("guard")
    anchor, state = loss.anchor, torch.zeros(1, 2)

    @torch.no_grad()
    def report(total, learned, length=10):
        """Gives the radius, the published policy, the candidate, the actor, and if it is noisy."""
        loss.agent.actor.log_std.fill_(learned)
        loss.average.log_std.fill_(learned)
        anchor.distance.fill_(0.6)
        number = trainer.collector.begun
        seed = loss.repeated_seed(number) or 2 * number + 2
        guard.episode_end(Episode(total, length, 0, trainer.collected_frames, 0, seed))
        trainer.collector.begun += 1
        trainer.collected_frames += 10
        guard.post_updates()
        spreads = [
            each.log_std[0].item() for each in (loss.policy, anchor.candidate, loss.agent.actor)
        ]
        action = loss.explore(state, np.random.default_rng(0), 0)
        noisy = not torch.equal(action, anchor.candidate.act(state))
        return [round(anchor.radius.item(), 3), *map(round, spreads), noisy]

    report.warnings, report.loss = trainer.warnings, loss
    return report


@pytest.fixture
def episode(report):
    """The same, once a search has ended."""
    assert report(100, 1) == [0.1, 0, 0, 1, False]  # the start, without noise
    assert report(104, 2) == [0.1, 0, 0, 2, False]
    assert report(102, 2) == [0.1, 0, 0, 2, True]
    assert report(80, 3) == [0.2, 0, 3, 3, True]  # with noise, which harms it
    assert report(85, 4) == [0.4, 3, 4, 4, True]  # a better candidate becomes the anchor
    assert report(79, 6) == [0.4, 3, 6, 6, True]  # a lower one does not
    assert report(90, 7) == [0.8, 6, 7, 7, True]
    assert report(20, 7) == [0.3, 6, 6, 6, True]  # a regression tightens and steps back
    assert report(20, 8) == [
        0.15,
        3,
        3,
        3,
        True,
    ]  # the anchor's own takes it halfway back
    assert report(95, 8) == [0.3, 3, 8, 8, True]
    assert report(95, 1) == [0.6, 8, 8, 1, False]  # the test begins
    return report


def test_a_lucky_candidate_does_not_stay_the_bar(report):
    for total in (100, 104, 102, 300, 100, 101, 99):
        report(total, 0)
    assert report(100, 5)[1:3] == [0, 5]  # the anchor has set a new bar
    assert report(130, 6)[1:3] == [5, 6]  # and a candidate that beats that is taken


def test_a_policy_that_passes_the_test_is_published(episode):
    assert [episode(total, 1)[1] for total in (110, 120, 115, 110)] == [8] * 4
    assert episode.warnings == []


@pytest.mark.parametrize(
    "totals", [(101, 100, 101, 100), (140, 150, 110, 20)], ids=["no gain", "luck"]
)
def test_else_the_start_is_published_whatever_the_search_saw(episode, totals):
    assert [episode(total, 1)[1] for total in totals] == [8, 8, 8, 0]
    assert "and the start 102 in 3" in episode.warnings[0]


@pytest.mark.parametrize(("total", "published"), [(105, 4), (101, 0)])
def test_after_a_regression_a_policy_halfway_back_gets_a_fresh_test(episode, total, published):
    assert [episode(each, 1)[1] for each in (20, total, total, total)] == [4, 4, 4, published]


@pytest.mark.parametrize("can_fail", [True])
class TestWhereEpisodesCanFail:
    @pytest.fixture(autouse=True)
    def _start_and_first_candidate(self, report):
        for total in (100, 104, 102):
            report(total, 0)
        assert report(60, 1)[1:3] == [0, 1]

    def test_a_candidate_needs_two_episodes_as_good_as_the_starts(self, report):
        assert report(90, 2)[1:3] == [0, 2]  # above the recent ones, but not the start
        assert report(130, 3)[1:3] == [0, 2]
        assert report(50, 4)[1:3] == [0, 4]  # its second episode failed
        assert report(130, 5)[1:3] == [0, 4]
        assert report(126, 6)[1:3] == [4, 6]

    @pytest.mark.parametrize(("length", "discount"), [(10, 0.97), (5, 0.99)])
    def test_the_critics_look_further_after_one_that_earns_fast_and_fails(
        self, report, length, discount
    ):
        report(80, 2, length)
        batch = Batch(*[torch.tensor([0.97, 0])] * 6)
        found = report.loss.looking_ahead(batch).discount.tolist()
        assert found == pytest.approx([discount, 0], abs=1e-3)

    @pytest.mark.parametrize(("usual", "published"), [(135, 1), (110, 0)])
    def test_one_failure_in_the_test_outweighs_only_a_small_gain(self, report, usual, published):
        while report.loss.learning:
            report(usual, 1)
        assert [report(total, 1)[1] for total in (usual, usual, 30)] == [1, 1, published]


@pytest.mark.parametrize(("can_fail", "reached"), [(False, 0.1), (True, 0.3)])
def test_the_first_states_are_held_closer_where_episodes_can_fail(report, reached):
    anchor, same = report.loss.anchor, (torch.zeros(4, 1), torch.full((4, 1), -20.0))
    anchor.outputs = lambda actor, state: actor
    anchor.squared_distance = lambda one, other: torch.tensor(0.0 if one is other else 0.01)
    assert anchor(None, same, same)[1]["anchor_distance"].item() == pytest.approx(reached)


def test_a_policy_that_stays_as_it_was_is_neither_trained_in_its_test_nor_scored_again(tmp_path):
    finetune = {"frames": 300, "eval_interval": 10, "eval_episodes": 1}
    toy = Quick(tmp_path, env={"subprocesses": False}, finetune=finetune)
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        curve, resets = trainer.module("curve"), []
        pool, reset = curve._measure.pool, curve._measure.pool.reset
        pool.reset = lambda seeds: resets.extend(seeds) or reset(seeds)
        trainer.train()
    assert trainer.optimization_stepper.updates == 250
    scores = [score for _, score in curve.points]
    assert 2 < len(resets) == 1 + np.count_nonzero(np.diff(scores)) < len(scores) - 8


RETURNS = st.lists(st.integers(-1000, 1000).map(float), min_size=2, max_size=8, unique=True)


@given(RETURNS, RETURNS)
def test_the_last_test_is_the_paired_one(gains, start):
    worse = -MARGIN * abs(np.mean(start))
    chance = ttest_1samp(gains, worse, alternative="greater").pvalue
    assert passes(gains, [], start) == (chance < FALSE_PASS and np.mean(gains) > 0)


def test_the_tests_episodes_begin_as_the_starts_did(tmp_path):
    toy = Quick(tmp_path, env={"subprocesses": False}, finetune={"frames": 300, **FEW_UPDATES})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        guard, episodes = trainer.module("guard"), []
        trainer.register_op("episode_end", lambda each: episodes.append((guard.phase, each.start)))
        trainer.train()
    rows = trainer.collector.replay.rows()
    start, search, test = (
        [rows[first, 0] for phase, first in episodes if phase == wanted]
        for wanted in ("start", "search", "test")
    )
    assert len(set(start)) == 5
    assert test[:5] == start
    assert not set(start) & set(search)


@pytest.mark.parametrize("episodes", [2, 3, 15])
def test_both_rules_err_as_often_as_they_state(episodes):
    new, old, other = np.random.default_rng(0).normal(1000, 300, (3, 1500, episodes))
    new -= MARGIN * 1000
    passed = np.mean(list(map(passes, (new - old).tolist(), repeat([]), old.tolist())))
    alarms = np.mean(list(map(regressed, new[:, :1].tolist(), old.tolist(), other.tolist())))
    assert FALSE_PASS - 0.06 < passed < FALSE_PASS + 0.02
    assert alarms == pytest.approx(FALSE_ALARM, abs=0.025)


def test_the_distance_between_choices_runs_from_0_to_1():
    left, right = torch.tensor([[[1.0, 0, 0]], [[0, 1.0, 0]]]).log()
    distance = ChoiceActor(1, [3], NetworkSettings(), None).squared_distance
    assert (distance((left,), (left,)), distance((left,), (right,))) == (0, 1)


def test_early_states_are_drawn_by_the_square_of_the_discount(tmp_path):
    with Toy(tmp_path, gamma=0.5).trainer("pretrain") as trainer:
        job, scaler = trainer.loss_module.job, trainer.loss_module.agent.scaler
    ages = (early_states(job) * scaler.std + scaler.mean)[:, 1] * 10
    shares = torch.bincount(ages.round().long()) / len(ages)
    assert shares[:4].tolist() == pytest.approx([3 / 4, 3 / 16, 3 / 64, 3 / 256], abs=0.02)


@pytest.mark.parametrize(("frames", "warned"), [(30, True), (300, False)])
def test_a_guard_that_published_nothing_says_so(tmp_path, frames, warned):
    toy = Quick(tmp_path, finetune={"frames": frames})
    warnings = [each for each in toy.finetune().warnings if "no new policy" in each]
    assert len(warnings) == warned


def test_a_candidate_lasts_an_episode_for_each_copy(tmp_path):
    toy = Quick(tmp_path, env={"subprocesses": False}, finetune={"envs": 4, "frames": 240})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        candidate, seen = trainer.loss_module.anchor.candidate, []
        trainer.register_op("pre_steps_log", lambda _: seen.append(candidate.log_std.tolist()))
        trainer.train()
    assert [tick for tick in range(1, 40) if seen[tick] != seen[tick - 1]] == [20, 30]


class Uneven(Line):
    """Its episodes last 3 to 10 steps, and each returns a number of its own."""

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        ended = truncated or (self.age > 2 and self.np_random.random() < 0.3)
        return observation, self.np_random.random() * ended, False, ended, info


def test_a_candidate_is_judged_only_by_episodes_that_it_ran_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("support.toy.Uneven", Uneven, raising=False)
    env = {"factory": "support.toy:Uneven", "subprocesses": False}
    toy = Quick(tmp_path, env=env, finetune={"envs": 4, "frames": 600, **FEW_UPDATES})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        guard, ticks, ends = trainer.module("guard"), {}, [0]
        judge = guard._steer

        def note(episode):
            now = trainer.collected_frames // 4 + 1
            ticks[episode.total] = now - episode.length + 1, episode.copy

        def checked():
            firsts, copies = zip(*(ticks[each] for each in guard.returns), strict=True)
            assert min(firsts) > max(ends[-1], guard.began // 4)
            assert np.bincount(copies).tolist() == [len(copies) // 4] * 4
            ends.append(trainer.collected_frames // 4)
            return judge()

        guard._steer = checked
        trainer.register_op("episode_end", note)
        trainer.train()
    assert len(ends) > 5


@pytest.mark.parametrize("pipeline", [tiny_pipeline, doors_pipeline])
def test_misleading_critics_wreck_the_policy_only_without_the_guard(tmp_path, pipeline):
    def curve(**finetune):
        finetune |= {
            "frames": 300,
            "eval_interval": 50,
            "optimizers": {"critics": {"learning_rate": 1e-9}},
        }
        sections = {"pretrain": {"steps": 600, "beta": 3}, "finetune": finetune}
        toy = Quick(tmp_path, None, pipeline, **sections)
        with toy.trainer("finetune", toy.pretrain().policy) as trainer:
            trainer.loss_module.agent.critics.body.layer(-1)[0].data.neg_()
            trainer.train()
        return [score for _, score in trainer.module("curve").points]

    guarded, plain = curve(), curve(guard=None)
    assert min(plain) < plain[0] - 5
    assert min(guarded) > guarded[0] - 2.5


@pytest.mark.parametrize(
    ("bonus", "finetune", "last"),
    [(-5, {}, 0.25), (5, {}, 0), (-5, {"offline_floor": 0.4}, 0.4), (-5, {"anneal_frames": 20}, 0)],
)
def test_the_logs_share_keeps_a_floor_while_returns_are_below_the_logs(
    tmp_path, bonus, finetune, last
):
    finetune = finetune | {"frames": 40, "eval_interval": 0}
    toy = Quick(tmp_path, env={"kwargs": {"bonus": bonus}}, pretrain=None, finetune=finetune)
    shares = []
    with toy.trainer("finetune") as trainer:
        trainer.metrics.add = lambda name, value: shares.extend([value] * (name == "offline_share"))
        trainer.train()
    assert shares[-1] == last
