import shutil

import numpy as np
import pytest
import torch
from support.torchrl_envs import Drift, counted_pendulum
from support.toy import tiny_pipeline
from support.training import episodes_of
from torchrl.envs import GymEnv, InitTracker, SerialEnv

import rlpipe
from rlpipe.config.control import NetworkSettings
from rlpipe.config.env import EnvSettings
from rlpipe.envs.make import describe_env
from rlpipe.errors import InputError
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header, Scaling
from rlpipe.policy.policy import Policy


def ours(name, **kwargs):
    return EnvSettings(factory=f"support.torchrl_envs:{name}", kwargs=kwargs)


def policy_for(env):
    spaces = describe_env(env).spaces
    torch.manual_seed(0)
    size, network = spaces.observation.size, NetworkSettings(hidden=(8,))
    scaling = Scaling.fit([0] * size, [1] * size, 0, 1)
    agent = Agent(
        Header(algorithm="bc", spaces=spaces, network=network, scaling=scaling, gamma=0.9)
    )
    return Policy(spaces, agent.policy.requires_grad_(False), agent.scaler)


@pytest.mark.parametrize(
    ("env", "make", "told"),
    [
        (ours("counted_pendulum"), counted_pendulum, False),
        (ours("Drift"), Drift, False),
        (ours("GymEnv", env_name="CartPole-v1"), lambda: GymEnv("CartPole-v1"), False),
        (
            ours("GymEnv", env_name="CartPole-v1", categorical_action_encoding=True),
            lambda: GymEnv("CartPole-v1", categorical_action_encoding=True),
            True,
        ),
    ],
    ids=["transformed", "own", "one-hot", "categorical"],
)
def test_our_episodes_in_a_torchrl_environment_are_its_own_rollouts(env, make, told):
    policy, theirs = policy_for(env), make()
    stream = torch.get_rng_state()
    episodes = episodes_of(policy, env.model_copy(update={"eval_copies": 3}), range(3))
    assert len({(episode.total, episode.length) for episode in episodes}) > 1
    assert torch.equal(stream, torch.get_rng_state())
    for seed, episode in enumerate(episodes):
        theirs.set_seed(seed)
        steps = theirs.rollout(500, policy.as_tensordict_module(theirs if told else None))["next"]
        assert (len(steps), steps["terminated"][-1].item()) == (episode.length, episode.terminated)
        assert steps["reward"].sum().item() == pytest.approx(episode.total, rel=1e-4)


def test_a_batched_environment_takes_the_module_but_is_no_factory_s_answer():
    policy = policy_for(ours("counted_pendulum"))
    steps = SerialEnv(2, counted_pendulum).rollout(3, policy.as_tensordict_module())
    np.testing.assert_allclose(steps["action"], policy(steps["observation"].numpy()), atol=1e-6)
    with pytest.raises(InputError, match=r"batch size \[2\]"):
        describe_env(ours("two_pendulums"))


def test_a_pipeline_with_a_history_trains_in_one_and_rolls_out_as_its_controller_acts(tmp_path):
    from support import torchrl_envs

    shutil.copy(torchrl_envs.__file__, tmp_path)
    sections = {"data": None, "pretrain": None, "history": 3, "validation": {"episodes": 4}}
    finetune = {"frames": 40, "eval_interval": 0, "random_frames": 10, "guard": None}
    file = tiny_pipeline(
        tmp_path, env={"factory": "torchrl_envs:Drift"}, finetune=finetune, **sections
    )
    path = rlpipe.run(file).finetune.policy
    module, controller = (
        rlpipe.load_policy(path).as_tensordict_module(),
        rlpipe.load_controller(path),
    )
    tracked = Drift().append_transform(InitTracker())
    for steps in (
        Drift().rollout(8, module),
        tracked.rollout(24, module, break_when_any_done=False),
    ):
        for step in steps:
            answer = controller.step(step.exclude("action").to_dict())
            assert answer.action["action[0]"] == pytest.approx(step["action"].item(), abs=1e-5)
            if step["next", "done"]:
                controller.reset()
