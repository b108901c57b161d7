import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy

from rlpipe.training.anchor import openings, squared_distance
from rlpipe.training.guard import Level


def test_returns_steer_the_radius_the_anchor_and_the_steps_back(tmp_path):
    toy = Toy(tmp_path, finetune={"guard": {"radius": 0.2, "loosen": 1.5, "tighten": 0.5}})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        loss, guard = trainer.loss_module, trainer.module("guard")
    anchor = loss.anchor

    @torch.no_grad()
    def episode(total, learned):
        """The spreads stand for the networks. The actor and its average have reached `learned`."""
        loss.agent.actor.log_std.fill_(learned)
        loss.average.log_std.fill_(learned)
        anchor.distance.fill_(0.1)
        guard.saw_episode(total, 10)
        guard()
        networks = (loss.policy, anchor.actor, anchor.trial, loss.agent.actor)
        return pytest.approx([anchor.radius.item(), *(each.log_std[0].item() for each in networks)])

    def plays_without_noise():
        state = torch.zeros(1, 2)
        return torch.equal(
            loss.explore(state, np.random.default_rng(0), 0), anchor.trial.act(state)
        )

    for network in (anchor.actor, anchor.trial, anchor.proven):
        network.log_std.zero_()
    guard.noisy.logged_spread = guard.noiseless.logged_spread = 3
    # The radius, the published policy, the anchor, the next trial and the actor:
    assert plays_without_noise()
    assert episode(-20, 0) == [0.3, 0, 0, 0, 0]  # the start, which does worse without noise
    assert episode(-5, 1) == [0.45, 0, 0, 1, 1]  # holds
    assert episode(-4, 2) == [0.675, 0, 1, 1, 2]  # rises: it is the anchor, and plays again
    assert plays_without_noise()
    assert episode(-19, 3) == [1.0125, 1, 1, 3, 3]  # and holds against the start: published
    assert not plays_without_noise()
    assert episode(-9, 4) == [1.0125, 1, 1, 4, 4]  # dips, which may be luck
    assert episode(-3, 5) == [1.51875, 1, 4, 4, 5]
    assert episode(-90, 6) == [1.51875, 1, 1, 1, 1]  # fails without noise: it is the anchor no more
    assert episode(-3, 7) == [2, 1, 1, 7, 7]  # the published policy needs no second exam
    assert episode(-90, 8) == [0.05, 1, 1, 1, 1]  # falls: tighter, and the anchor plays next
    assert episode(-90, 9) == [0.05, 1, 1, 1, 1]


@pytest.mark.parametrize("logged_spread", [0, 10, 5000])
def test_the_tolerance_comes_to_fit_luck_whatever_the_log_says(logged_spread):
    level, tolerances = Level(logged_spread), []
    for total in np.random.default_rng(0).normal(0, 100, 200):
        level.place(total)
        tolerances.append(level.tolerance)
    assert 80 < np.median(tolerances) < 260


def test_a_few_falls_do_not_pass_for_luck():
    level = Level(logged_spread=100)
    gains = [level.place(total) for total in [1000, 1020, 990, 100] * 10]
    assert max(gains[3::4]) < -2


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=30), st.floats(0, 1e6))
def test_the_level_never_falls_by_more_than_the_tolerance(totals, logged_spread):
    level = Level(logged_spread)
    level.place(totals[0])
    for total in totals[1:]:
        before, tolerance = level.value, level.tolerance
        gain = level.place(total)
        assert before - tolerance <= level.value <= max(before, total)
        assert gain * (total - before) >= 0


def test_the_distance_between_choices_runs_from_0_to_1():
    left, right = torch.tensor([[[1.0, 0, 0]], [[0, 1.0, 0]]]).log()
    assert (squared_distance(left, left), squared_distance(left, right)) == (0, 1)


def test_openings_are_drawn_as_the_discount_weighs_an_episodes_steps(tmp_path):
    toy = Toy(tmp_path)
    with toy.trainer("pretrain") as trainer:
        scaler = trainer.loss_module.agent.scaler
    ages = (openings(toy.dataset, scaler, 0.5, seed=0) * scaler.std + scaler.mean)[:, 1] * 10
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
