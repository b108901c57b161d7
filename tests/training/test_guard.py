import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.toy import Line, doors_pipeline, tiny_pipeline
from support.training import Toy

from rlpipe.algorithms.guard.anchor import early_states, squared_distance
from rlpipe.algorithms.guard.guard import ReturnBaseline
from rlpipe.training.experience.driver import Episode


@pytest.fixture
def episode(tmp_path):
    """Tells the guard a return. The networks' spreads stand for them, and the tolerance is 3."""
    toy = Toy(tmp_path, finetune={"guard": {"radius": 0.1, "loosen": 2, "tighten": 0.5}})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        loss, guard = trainer.loss_module, trainer.module("guard")
    anchor, state = loss.anchor, torch.zeros(1, 2)
    guard.noisy.logged_spread = guard.noiseless.logged_spread = 3

    @torch.no_grad()
    def play(total, learned):
        """Gives the radius, the published policy, the next trial, the actor, and if it is noisy."""
        loss.agent.actor.log_std.fill_(learned)
        loss.average.log_std.fill_(learned)
        anchor.distance.fill_(0.6)
        guard.episode_end(Episode(total, 10, 0, 0))
        guard.post_updates()
        spreads = [each.log_std[0].item() for each in (loss.policy, anchor.trial, loss.agent.actor)]
        action = loss.explore(state, np.random.default_rng(0), 0)
        noisy = not torch.equal(action, anchor.trial.act(state))
        return [round(anchor.radius.item(), 3), *spreads, noisy]

    for network in (anchor.actor, anchor.trial):
        network.log_std.zero_()
    assert anchor.examined
    assert play(-20, 0) == [0.2, 0, 0, 0, True]  # the start, which does worse without noise
    assert play(-5, 1) == [0.4, 0, 1, 1, True]  # holds
    assert play(-4, 2) == [0.8, 0, 1, 2, False]  # rises, so it is examined
    return play


def test_a_clear_lead_over_the_published_policy_is_published_at_once(episode):
    assert episode(-16, 3) == [1.6, 1, 3, 3, True]


def test_a_small_lead_has_to_last(episode):
    assert episode(-19.5, 3) == [1.6, 0, 1, 3, False]
    assert episode(-20.5, 4) == [2, 0, 1, 4, False]
    assert episode(-19.5, 5) == [2, 1, 5, 5, True]


def test_a_policy_that_only_holds_is_not_published(episode):
    assert episode(-22, 3) == [1.6, 0, 3, 3, True]


def test_a_fall_tightens_and_steps_back_but_one_dip_may_be_luck(episode):
    assert episode(-90, 3) == [0.3, 0, 0, 0, False]
    assert episode(-90, 4) == [0.3, 0, 4, 4, True]  # the published policy's own fall
    assert episode(-5, 5) == [0.6, 0, 5, 5, True]
    assert episode(-9, 6) == [0.6, 0, 6, 6, True]
    assert episode(-9, 7) == [0.3, 0, 0, 0, False]


@pytest.mark.parametrize(
    "logged", [[], [700], [900, 1100] * 5, [10, 30] * 5, [-4000, 6000] * 5], ids=str
)
def test_the_tolerance_comes_to_fit_luck_whatever_the_log_says(logged):
    level, tolerances = ReturnBaseline.of(logged, copies=1), []
    for total in np.random.default_rng(0).normal(1000, 100, 200):
        level.follow(total)
        tolerances.append(level.tolerance)
    assert 80 < np.median(tolerances) < 260


@pytest.mark.parametrize("totals", [[1000, 1020, 990, 100], [1000, 100, 100]])
def test_falls_do_not_come_to_pass_for_luck(totals):
    level = ReturnBaseline.of([900, 1100] * 5, copies=1)
    for total in totals * 10:
        level.follow(total)
        assert level.gain(100) < -2


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=30), st.floats(0, 1e6))
def test_the_level_never_falls_by_more_than_the_tolerance(totals, logged_spread):
    level = ReturnBaseline(logged_spread)
    level.follow(totals[0])
    for total in totals[1:]:
        before, tolerance = level.value, level.tolerance
        level.follow(total)
        assert before - tolerance <= level.value <= max(before, total)


def test_the_distance_between_choices_runs_from_0_to_1():
    left, right = torch.tensor([[[1.0, 0, 0]], [[0, 1.0, 0]]]).log()
    assert (squared_distance(left, left), squared_distance(left, right)) == (0, 1)


def test_early_states_are_drawn_as_the_discount_weighs_an_episodes_steps(tmp_path):
    with Toy(tmp_path, gamma=0.5).trainer("pretrain") as trainer:
        job, scaler = trainer.loss_module.job, trainer.loss_module.agent.scaler
    ages = (early_states(job) * scaler.std + scaler.mean)[:, 1] * 10
    shares = torch.bincount(ages.round().long()) / len(ages)
    assert shares[:4].tolist() == pytest.approx([0.5, 0.25, 0.125, 0.0625], abs=0.02)


@pytest.mark.parametrize(("frames", "warned"), [(30, True), (300, False)])
def test_a_guard_that_published_nothing_says_so(tmp_path, frames, warned):
    toy = Toy(tmp_path, finetune={"frames": frames})
    warnings = [each for each in toy.finetune().warnings if "no new policy" in each]
    assert len(warnings) == warned


def test_a_trial_lasts_an_episode_for_each_copy(tmp_path):
    toy = Toy(tmp_path, env={"subprocesses": False}, finetune={"envs": 4, "frames": 80})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        trial, seen = trainer.loss_module.anchor.trial, []
        trainer.register_op("pre_steps_log", lambda _: seen.append(trial.log_std.tolist()))
        trainer.train()
    assert [tick for tick in range(1, 20) if seen[tick] != seen[tick - 1]] == [10]


class Uneven(Line):
    """Its episodes last 3 to 10 steps, and each returns a number of its own."""

    def step(self, action):
        observation, _, _, truncated, info = super().step(action)
        ended = truncated or (self.age > 2 and self.np_random.random() < 0.3)
        return observation, self.np_random.random() * ended, False, ended, info


def test_a_trial_is_judged_only_by_episodes_that_it_played_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("support.toy.Uneven", Uneven, raising=False)
    env = {"factory": "support.toy:Uneven", "subprocesses": False}
    toy = Toy(tmp_path, env=env, finetune={"envs": 4, "frames": 600, "eval_interval": 0})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        guard, ticks, ends = trainer.module("guard"), {}, [0]
        judge = guard._judge

        def note(episode):
            now = trainer.collected_frames // 4 + 1
            ticks[episode.total] = now - episode.length + 1, episode.copy

        def checked(total):
            firsts, copies = zip(*(ticks[each] for each in guard.returns), strict=True)
            assert min(firsts) > ends[-1]
            assert sorted(copies) == [0, 1, 2, 3]
            ends.append(trainer.collected_frames // 4)
            judge(total)

        guard._judge = checked
        trainer.register_op("episode_end", note)
        trainer.train()
    assert len(ends) > 8


@pytest.mark.parametrize("pipeline", [tiny_pipeline, doors_pipeline])
def test_misleading_critics_wreck_the_policy_only_without_the_guard(tmp_path, pipeline):
    def curve(**finetune):
        finetune |= {"frames": 300, "optimizers": {"critics": {"learning_rate": 1e-9}}}
        toy = Toy(tmp_path, None, pipeline, pretrain={"steps": 600, "beta": 3}, finetune=finetune)
        with toy.trainer("finetune", toy.pretrain().policy) as trainer:
            trainer.loss_module.agent.critics.body.layer(-1)[0].data.neg_()
            trainer.train()
        return [score for _, score in trainer.module("curve").points]

    guarded, plain = curve(), curve(guard=None)
    assert min(plain) < plain[0] - 5
    assert min(guarded) > guarded[0] - 2.5
