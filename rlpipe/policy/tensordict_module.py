"""A policy as TorchRL takes one."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import OneHot
from torchrl.envs import EnvBase

from rlpipe.envs.torchrl_env import observation_keys
from rlpipe.errors import InputError
from rlpipe.policy.signature import Signature
from rlpipe.spaces.specs import Spaces

STATE = "policy_state"


class PolicyModule(TensorDictModule):
    """It takes any batch size, and reads `action_mask` and `is_init` where they are."""

    module: Any

    def __init__(
        self, graph: nn.Module, spaces: Spaces, signature: Signature, env: EnvBase | None
    ) -> None:
        if spaces.action.kind == "joint":
            raise InputError("A team's policy takes PettingZoo's dicts, and has no TorchRL form.")
        parts: list[Any] = [tuple(map(str, part.path)) for part in spaces.observation.parts]
        parts += [tuple(map(str, image.path)) for image in spaces.observation.images]
        if not spaces.observation.nested:
            parts = ["observation"] if env is None else observation_keys(env)
        results: list[Any] = ["action" if env is None else env.action_key]
        results += [STATE] if signature.history else []
        super().__init__(graph, in_keys=parts, out_keys=results)
        self._spaces, self._state_shape = spaces, signature.state_shape
        self._spec = None if env is None else env.action_spec_unbatched

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        spaces, count = self._spaces, data.batch_size.numel()
        device = self.module.scaler.mean.device

        def rows(key: Any) -> Tensor:
            values: Tensor = data[key].reshape(count, -1).to(device, torch.float32)
            return values

        parts = [rows(key) for key in self.in_keys if key in data.keys(True)]
        images = spaces.observation.images
        if sum(p.shape[1] for p in parts) != spaces.observation.size + sum(
            math.prod(i.shape) for i in images
        ):
            raise InputError(
                f"This policy's observation is {spaces.observation}, which the keys {self.in_keys} "
                "do not hold. Give `as_tensordict_module` the environment, to use its keys."
            )
        for place, image in enumerate(images, len(parts) - len(images)):
            parts[place] = image.shrink(parts[place].view(-1, *image.shape).cpu(), torch).to(device)
        inputs = {"observation": torch.cat(parts, 1)}
        if "action_mask" in data and spaces.action.kind == "discrete":
            inputs["action_mask"] = rows("action_mask")
        if STATE not in self.out_keys:
            return data.set(self.out_keys[0], self._encoded(self.module(**inputs)[0], data))
        state = torch.zeros(count, *self._state_shape, device=device)
        state = rows(STATE).view_as(state) if STATE in data else state
        if "is_init" in data:
            state = state * (1 - rows("is_init")[:, :, None])
        position = torch.full((count, spaces.action.columns), torch.nan, device=device)
        action, following, _ = self.module(position=position, state=state, **inputs)
        # Not under `next`, from where TorchRL carries over only what the environment declares.
        data.set(STATE, following.reshape(*data.batch_size, *self._state_shape))
        return data.set(self.out_keys[0], self._encoded(action, data))

    def _encoded(self, action: Tensor, data: TensorDictBase) -> Tensor:
        ours, spec = self._spaces.action, self._spec
        if isinstance(spec, OneHot) or (spec is None and ours.kind == "discrete"):
            action = ours.encode(action.reshape(len(action), -1).float(), torch).long()
        else:
            action = action - ours.start
        like = action[0] if spec is None else spec
        return action.reshape((*data.batch_size, *like.shape)).to(like.dtype)
