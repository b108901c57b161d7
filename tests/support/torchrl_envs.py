"""Environments as a user of TorchRL writes them."""

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, GymEnv, RewardScaling, RewardSum, SerialEnv, StepCounter


def counted_pendulum():
    transforms = Compose(StepCounter(12), RewardScaling(0, 0.1), RewardSum())
    return GymEnv("Pendulum-v1").append_transform(transforms)


def two_pendulums():
    return SerialEnv(2, counted_pendulum)


class Drift(EnvBase):
    """It has nested observations and its state in the tensordict, and seeds torch itself."""

    def __init__(self):
        super().__init__()
        body = Composite(place=Unbounded((2,)))
        self.observation_spec = Composite(body=body, age=Unbounded((1,)))
        self.state_spec = self.observation_spec.clone()
        self.action_spec, self.reward_spec = Bounded(-1, 2, (1,)), Unbounded((1,))

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict):
        return TensorDict({"body": {"place": torch.randn(2)}, "age": torch.zeros(1)})

    def _step(self, tensordict):
        place = tensordict["body", "place"] + 0.2 * tensordict["action"] + 0.1 * torch.randn(2)
        age, reward = tensordict["age"] + 1, -place.abs().sum(0, keepdim=True)
        return TensorDict(
            {"body": {"place": place}, "age": age, "reward": reward, "done": age >= 8}
        )
