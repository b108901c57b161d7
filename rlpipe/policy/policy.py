"""A trained policy as a plain function of observations."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlpipe.errors import DivergenceError, InputError
from rlpipe.policy.agent import Agent, load_agent
from rlpipe.policy.bodies import Factory
from rlpipe.policy.graphs import Stateful, Stateless
from rlpipe.policy.scaler import Scaler
from rlpipe.policy.signature import Signature, image_inputs
from rlpipe.spaces.specs import Floats, Spaces

if TYPE_CHECKING:
    from tensordict.nn import TensorDictModule
    from torchrl.envs import EnvBase


class Policy:
    """Call it with one raw observation or a batch. It gives the environment's own action."""

    def __init__(self, spaces: Spaces, actor: Any, scaler: Scaler) -> None:
        """`actor.act` maps features to scaled actions."""
        self.spaces = spaces
        self.module = (Stateful if scaler.history else Stateless)(actor, scaler)
        """What the ONNX file holds."""
        self.history, self.limits = scaler.history, scaler.limits

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """`mask` marks the allowed choices, where the observation has no `action_mask` part."""
        if self.history:
            raise InputError(
                "This policy has `history`, `max_move` or `min_hold`, so its action depends on "
                "earlier steps. Load it with `rlpipe.load_controller`, which keeps them."
            )
        flat = self.spaces.observation.flatten(observation)
        if not np.isfinite(flat).all():
            raise InputError(
                "An observation is not finite, so there is no action for it. "
                "`rlpipe.load_controller` gives a controller that holds its last action instead."
            )
        arrays = [flat] if mask is None else [flat, self.spaces.allowed(flat, mask)]
        actions = self.on_windows(*(array.reshape(-1, array.shape[-1]) for array in arrays))
        action = self.spaces.action
        return action.for_env(actions.reshape(*flat.shape[:-1], action.columns))

    def on_windows(self, seen: Floats, mask: Floats | None = None) -> Floats:
        """Actions as a table holds them, for windows or else flat observations. No fallbacks."""
        with torch.inference_mode():
            tensors = [self._tensor(array) for array in (seen, mask) if array is not None]
            actions: Floats = self.module.act(*tensors).cpu().numpy()
        if not np.isfinite(actions).all():
            raise DivergenceError("The policy's action is not finite, and was not applied")
        return actions

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.array(array, np.float32)).to(self.module.scaler.mean.device)

    @cached_property
    def signature(self) -> Signature:
        more: dict[str, Any] = {}
        if self.history and isinstance(self.module, Stateful):
            low, high = self.module.known_range or (None, None)
            more = {"history": self.history.steps, "moves": self.history.moves}
            more |= {"known_low": low, "known_high": high}
        return Signature.of(self.spaces, self.module.scaler.parts, **more)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """The ONNX file's outputs, from its inputs."""
        if "image" in inputs:  # Its graph takes them shrunk, at the end of the observation.
            inputs, images = dict(inputs), image_inputs(self.spaces.observation.images)
            parts = [inputs["observation"]] if "observation" in inputs else []
            parts += [image.flatten(inputs.pop(name)) for name, image in images.items()]
            inputs["observation"] = np.hstack(parts)
        with torch.inference_mode():
            outputs = self.module(**{name: self._tensor(array) for name, array in inputs.items()})
        names = self.signature.outputs
        return {name: each.cpu().numpy() for name, each in zip(names, outputs, strict=True)}

    def as_tensordict_module(self, env: "EnvBase | None" = None) -> "TensorDictModule":
        """For TorchRL's `env.rollout`. A history is kept under the key `policy_state`.

        As for TorchRL's recurrent modules, an `InitTracker` tells it where episodes begin.
        A discrete action is one-hot, as in TorchRL's `GymEnv`, unless `env` has another spec.
        """
        from rlpipe.policy.tensordict_module import PolicyModule

        return PolicyModule(self.module, self.spaces, self.signature, env)


def frozen_agent(
    path: str | Path, device: str, factory: Factory | None, kind: type[Agent] = Agent
) -> Agent:
    if not (factory is None or callable(factory)):
        raise InputError(f"`factory` should be the function itself, not {factory!r}.")
    return load_agent(path, factory, kind).requires_grad_(False).eval().to(device)


def load_policy(path: str | Path, device: str = "cpu", factory: Factory | None = None) -> Policy:
    """The deterministic policy in a checkpoint, given as its file or the folder that holds it."""
    agent = frozen_agent(path, device, factory)
    return Policy(agent.header.spaces, agent.policy, agent.scaler)
