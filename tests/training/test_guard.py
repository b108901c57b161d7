import pytest
import torch
from support.training import Toy


def same(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_returns_steer_the_radius_the_anchor_and_the_steps_back(tmp_path):
    toy = Toy(tmp_path, finetune={"guard": {"radius": 0.2, "loosen": 1.5, "tighten": 0.5}})
    with toy.trainer("finetune", toy.pretrain().policy) as trainer:
        loss, guard = trainer.loss_module, trainer.module("guard")
    actor, policy, anchor = loss.agent.actor, loss.policy, loss.anchor

    @torch.no_grad()
    def episode(total):
        for network in (actor, policy):
            network.log_std += torch.rand(2)
        anchor.distance.fill_(0.1)
        guard.saw_episode(total, 10)
        guard()
        return anchor.radius.item(), same(anchor.actor, policy), same(actor, policy)

    assert episode(-5) == (pytest.approx(0.3), False, False)  # holds
    assert episode(-4) == (pytest.approx(0.45), True, False)  # rises: the anchor moves up
    proven = anchor.actor.log_std.clone()
    assert episode(-90) == (pytest.approx(0.05), False, True)  # falls: back to the average
    assert episode(-15) == (pytest.approx(0.025), True, True)  # again: back to the anchor
    assert torch.equal(actor.log_std, proven)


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
