"""How far actions lie from those that were logged in similar states."""

import math

import torch
from torch import Tensor

_NEIGHBOURS, _BLOCK = 10, 500


class Support:
    """Logged states and actions, as critics see them."""

    def __init__(self, states: Tensor, actions: Tensor, discrete: bool) -> None:
        self._states, self._actions = states, actions
        self._farthest = math.sqrt(2 if discrete else 4 * actions.shape[1])
        self.spread = float(actions.var(0, correction=0).sum().sqrt()) / self._farthest
        """The logged actions' standard deviation, as a share of their range."""

    def stray(self, states: Tensor, actions: Tensor) -> Tensor:
        """Each action's distance to the nearest such action, as a share of the range."""
        found = []
        for some, taken in zip(
            torch.split(states, _BLOCK), torch.split(actions, _BLOCK), strict=True
        ):
            distances = torch.cdist(some, self._states)
            nearest = distances.topk(min(_NEIGHBOURS, len(self._states)), largest=False).values
            # States that are exactly as near as the last neighbour are neighbours too.
            apart = torch.cdist(taken, self._actions)
            found.append(apart.masked_fill_(distances > nearest[:, -1:], math.inf).amin(1))
        return torch.cat(found) / self._farthest

    def typical(self, states: Tensor) -> Tensor:
        """The action that was logged in the most similar state."""
        nearest = [
            torch.cdist(some, self._states).argmin(1) for some in torch.split(states, _BLOCK)
        ]
        return self._actions[torch.cat(nearest)]
