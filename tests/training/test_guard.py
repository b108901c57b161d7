import numpy as np
import pytest
import torch
from support.training import Toy

from rlpipe.training.guard import openings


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
    # The radius, the published policy, the anchor, the next trial and the actor:
    assert episode(-5, 1) == [0.3, 0, 0, 1, 1]  # holds
    assert episode(-4, 2) == [0.45, 0, 1, 1, 2]  # rises: it is the anchor, and plays again
    assert plays_without_noise()
    assert episode(-4, 3) == [0.675, 1, 1, 3, 3]  # and holds, so it is published
    assert not plays_without_noise()
    assert episode(-9, 4) == [0.675, 1, 1, 4, 4]  # dips, which may be luck
    assert episode(-3, 5) == [1.0125, 1, 4, 4, 5]
    assert episode(-90, 6) == [1.0125, 1, 1, 1, 1]  # fails without noise: it is the anchor no more
    assert episode(-3, 7) == [1.51875, 1, 1, 1, 7]
    assert episode(-3, 8) == [2, 1, 1, 8, 8]
    assert episode(-90, 9) == [0.05, 1, 1, 1, 1]  # falls: tighter, and the anchor plays next


def test_openings_are_drawn_as_the_discount_weighs_an_episodes_steps(tmp_path):
    ages = openings(Toy(tmp_path).dataset, 0.5, seed=0)[:, 1] * 10
    shares = torch.bincount(ages.round().long()) / len(ages)
    assert shares[:4].tolist() == pytest.approx([0.5, 0.25, 0.125, 0.0625], abs=0.02)


def test_a_trial_lasts_an_episode_for_each_copy(tmp_path):
    toy = Toy(tmp_path, env={"subprocesses": False}, finetune={"envs": 4, "frames": 80})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        trial, seen = trainer.loss_module.anchor.trial, []
        trainer.register_op("pre_steps_log", lambda _: seen.append(trial.log_std.tolist()))
        trainer.train()
    assert [tick for tick in range(1, 20) if seen[tick] != seen[tick - 1]] == [10]


def test_misleading_critics_wreck_the_policy_only_without_the_guard(tmp_path):
    def curve(**finetune):
        finetune |= {"frames": 300, "optimizers": {"critics": {"learning_rate": 1e-9}}}
        toy = Toy(tmp_path, pretrain={"steps": 600, "beta": 3}, finetune=finetune)
        with toy.trainer("finetune", toy.pretrain().policy) as trainer:
            trainer.loss_module.agent.critics.body.layer(-1)[0].data.neg_()
            trainer.train()
        return [score for _, score in trainer.module("curve").points]

    guarded, plain = curve(), curve(guard=None)
    assert min(plain) < plain[0] - 5
    assert min(guarded) > guarded[0] - 2.5
