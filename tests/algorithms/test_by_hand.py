"""What TorchRL's losses cannot check, such as n-step discounts: terms against their equations."""

import numpy as np
import pytest
import torch
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy
from torch.testing import assert_close

from rlpipe.training.experience.batch import Batch

ROWS = 16


def trainer_of(folder, pipeline=tiny_pipeline, stage="finetune", **section):
    toy = Toy(folder, pipeline=pipeline, env={"subprocesses": False}, **{stage: section})
    with toy.trainer(stage) as trainer, torch.no_grad():
        for parameter in trainer.loss_module.parameters():  # so that targets differ
            parameter += 0.1 * torch.randn_like(parameter)
    return trainer


def batch_of(discrete=False):
    torch.manual_seed(0)
    states, action = torch.randn(2, ROWS, 2), torch.rand(ROWS, 2) * 2 - 1
    if discrete:
        states = torch.cat([states, torch.ones(2, ROWS, 4)], -1)
        action = torch.eye(4)[torch.randint(4, (ROWS,))]
    discount = 0.9 ** torch.randint(1, 4, (ROWS,)) * (torch.rand(ROWS) > 0.2)
    return Batch(states[0], action, torch.randn(ROWS), states[1], discount, torch.zeros(ROWS))


def assert_terms(loss, terms, **expected):
    """Their values, and that each reaches its own part alone."""
    for part, value in expected.items():
        assert_close(terms[f"loss_{part}"], value)
        loss.zero_grad()
        terms[f"loss_{part}"].backward(retain_graph=True)
        trained = {
            n for n, p in loss.groups.items() if any(w.grad is not None for w in p.parameters)
        }
        assert trained == {part}


@pytest.mark.parametrize("algorithm", ["td3", "td3_bc", "ddpg"])
def test_deterministic_actors(tmp_path, algorithm):
    stage = "pretrain" if algorithm == "td3_bc" else "finetune"
    quiet = {} if algorithm == "ddpg" else {"target_noise": 0}
    loss = trainer_of(tmp_path, stage=stage, algorithm=algorithm, **quiet).loss_module
    agent, batch = loss.agent, batch_of()
    after, action = batch.next_observation, agent.actor.act(batch.observation)
    ahead = agent.target_critics(after, loss.target_actor.act(after))
    q, chosen = (agent.critics(batch.observation, each) for each in (batch.action, action))
    if algorithm == "ddpg":
        critics, actor = (q - batch.reward - batch.discount * ahead).square().mean(), -chosen.mean()
    else:
        critics = (q - batch.reward - batch.discount * ahead.amin(0)).square().mean(1).sum()
        actor = -chosen[0].mean()
    if algorithm == "td3_bc":
        actor = 2.5 * actor / chosen[0].abs().mean() + (action - batch.action).square().mean()
    assert_terms(loss, loss(batch, True), critics=critics, actor=actor)


def test_rebrac(tmp_path):
    loss = trainer_of(tmp_path, stage="pretrain", algorithm="rebrac", deviation=0.2).loss_module
    agent, batch = loss.agent, batch_of()
    action, cloned = (each.act(batch.observation) for each in (agent.actor, loss.clone))
    error, variance = ((each - batch.action).square().mean() for each in (action, cloned))
    value = agent.critics(batch.observation, action).amin(0).mean()
    weight = -loss.log_weight * (error / (1.04 * variance) - 1)
    actor = loss.log_weight.exp() * error - value
    assert_terms(loss, loss(batch, True), actor=actor, clone=variance, cloning_weight=weight)


@pytest.mark.parametrize("deviation", [0.4, 0.8])
def test_rebracs_weight_holds_the_actor_at_its_deviation(tmp_path, deviation):
    """The log is uniform around 0, and the critics pull the actor to the bounds."""
    pretrain = {"algorithm": "rebrac", "deviation": deviation, "actor_interval": 1}
    pretrain |= {"steps": 900, "batch_size": 128, "eval_interval": 0}
    with Toy(tmp_path, pretrain=pretrain, gamma=0.5).trainer("pretrain") as trainer:
        trainer.train()
        batch = trainer._draw()
    distance = trainer.loss_module.agent.actor.act(batch["observation"]).square().mean().sqrt()
    assert distance.item() == pytest.approx(deviation / 3**0.5, rel=0.25)


@pytest.mark.parametrize("double", [True, False])
def test_dqn(tmp_path, double):
    loss = trainer_of(tmp_path, doors_pipeline, algorithm="dqn", double=double).loss_module
    agent, batch = loss.agent, batch_of(discrete=True)
    ahead = agent.target_critics.every(batch.next_observation)
    chooser = agent.critics.every(batch.next_observation) if double else ahead
    target = batch.reward + batch.discount * ahead.gather(2, chooser.argmax(2, True))[..., 0]
    error = agent.critics(batch.observation, batch.action) - target
    assert_terms(loss, loss(batch, True), critics=error.square().mean())
    assert [loss.epsilon(frames) for frames in (0, 10, 20, 99)] == pytest.approx(
        [1, 0.51, 0.02, 0.02]
    )


def test_discrete_sac(tmp_path):
    loss = trainer_of(tmp_path, doors_pipeline, entropy_backup=True, alpha=0.5).loss_module
    agent, batch, alpha = loss.agent, batch_of(discrete=True), loss.log_alpha.exp()

    def soft(state, critics):
        log_probs = agent.actor.log_probs(state)
        return (log_probs.exp() * (critics.every(state).amin(0) - alpha * log_probs)).sum(1)

    target = batch.reward + batch.discount * soft(batch.next_observation, agent.target_critics)
    entropy = torch.distributions.Categorical(
        logits=agent.actor.log_probs(batch.observation)
    ).entropy()
    assert_terms(
        loss,
        loss(batch, True),
        critics=(agent.critics(batch.observation, batch.action) - target).square().mean(1).sum(),
        actor=-soft(batch.observation, agent.critics).mean(),
        temperature=loss.log_alpha * (entropy.mean() - 0.3 * np.log(4)),
    )


def test_advantages_follow_each_copy_and_bootstrap_at_a_time_limit(tmp_path):
    section = {"envs": 2, "rollout": 24, "frames": 24, "normalize_advantage": False}
    trainer = trainer_of(tmp_path, algorithm="a2c", gae_lambda=0.5, **section)
    list(trainer.collector)
    batch, last = trainer.collector.replay.latest(24)
    value = trainer.loss_module.agent.value
    errors = batch.reward + 0.9 * value(batch.next_observation) - value(batch.observation)
    expected = torch.zeros(26)
    for row in reversed(range(24)):
        expected[row] = errors[row] + 0.9 * 0.5 * expected[row + 2] * ~last[row]
    drawn = trainer._sample(0, 24)
    order = torch.cdist(drawn.observation, batch.observation).argmin(1)
    assert (last.sum(), sorted(order.tolist())) == (2, list(range(24)))
    assert_close(drawn.advantage[:, 0], expected[order])
    assert_close(drawn.value_target[:, 0], expected[order] + value(drawn.observation))


@pytest.mark.parametrize("proximal_rate", [None, 0.1])
def test_ppo(tmp_path, proximal_rate):
    section = {"rollout": 50, "clip": 0.1, "proximal_rate": proximal_rate}
    trainer = trainer_of(tmp_path, doors_pipeline, algorithm="ppo", **section)
    list(trainer.collector)
    loss, batch = trainer.loss_module, trainer._sample(0, 100)
    with torch.no_grad():
        loss.agent.actor.body.layer(-1)[1][..., 0] += 0.3

    def log_prob(actor):
        return actor.distribution(batch.observation).log_prob(batch.action)

    proximal = log_prob(loss.proximal) if proximal_rate else batch.action_log_prob
    ratio, advantage = (log_prob(loss.agent.actor) - proximal).exp(), batch.advantage[:, 0]
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
    terms = loss(batch, True)
    assert terms["clip_fraction"] > 0
    assert_terms(
        loss,
        terms,
        actor=-((proximal - batch.action_log_prob).exp() * gain).mean(),
        value=(loss.agent.value(batch.observation) - batch.value_target[:, 0]).square().mean(),
    )
