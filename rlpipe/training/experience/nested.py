"""An update's batch under the nested keys that TorchRL's own hooks look for."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from rlpipe.training.loss import Loss, Objective


def with_nested_keys(
    batch: TensorDictBase, loss: Objective, hooks: Callable[[TensorDictBase], TensorDictBase]
) -> TensorDictBase:
    """Pass the batch through `hooks`. What they change under `next` reaches the loss."""
    if not (isinstance(loss, Loss) and "reward" in batch):
        return hooks(batch)
    # In raw units, since a hook may have taken its statistics from collected frames.
    scale = loss.agent.scaler.reward_scale
    reward, observation = batch["reward"][:, None] / scale, batch["next_observation"]
    ended = batch["discount"][:, None] == 0
    after: Any = {"observation": observation, "reward": reward, "terminated": ended, "done": ended}
    batch["next"] = TensorDict(after, batch.shape).clone()
    batch = hooks(batch)
    if not torch.equal(changed := batch.get(("next", "reward"), reward), reward):
        batch["reward"] = changed[:, 0] * scale
    if not torch.equal(changed := batch.get(("next", "observation"), observation), observation):
        batch["next_observation"] = changed
    return batch
