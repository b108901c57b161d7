"""The reward and the true ends in the simulator: by formula where it can be, and else learned."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlpipe.formulas.columns import entries_named
from rlpipe.formulas.expression import Expression, Variable, functions_of
from rlpipe.plant.dynamics import Dynamics, predict
from rlpipe.plant.log import PlantLog, spread_of, thinned
from rlpipe.plant.model.descent import descend
from rlpipe.spaces.specs import Spaces, reading_names

TORCH = functions_of(torch, lambda values: torch.as_tensor(values, dtype=torch.float32))
LEARNED = "the learned part"
PAST = 4
"""The frames that a formula may reach back over, the present one included."""


class Head(nn.Module):
    """A number from two frames in a row."""

    mean: Tensor
    spread: Tensor
    level: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2 * width, 64), nn.ReLU(), nn.Linear(64, 32), nn.SiLU(), nn.Linear(32, 1)
        )
        for name, size in (("mean", 2 * width), ("spread", 2 * width), ("level", 1), ("scale", 1)):
            self.register_buffer(name, torch.ones(size))

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        inputs = (torch.cat([after, after - before], -1) - self.mean) / self.spread
        return torch.addcmul(self.level, self.layers(inputs), self.scale).squeeze(-1)

    def fit(
        self, before: Tensor, after: Tensor, targets: Tensor, steps: int, flags: bool
    ) -> "Head":
        """To numbers, or to the log-odds of `flags`."""
        inputs = torch.cat([after, after - before], -1)
        self.mean, self.spread = inputs.mean(0), spread_of(inputs)
        if flags:
            self.level, self.scale = targets.mean()[None].logit(1e-6), torch.full((1,), 5.0)
        else:
            self.level, self.scale = targets.mean()[None], targets.std(correction=0)[None]

        def loss(_: int) -> Tensor:
            rows = torch.randint(len(targets), (256,))
            outputs = self(before[rows], after[rows])
            if flags:
                return functional.binary_cross_entropy_with_logits(outputs, targets[rows])
            return functional.mse_loss(outputs, targets[rows]) / (self.scale.square().sum() + 1e-30)

        for _ in descend(self.parameters(), loss, steps, 1e-2):
            pass
        return self.requires_grad_(False)


class Reward(nn.Module):
    """It scores frames `(..., PAST + steps, width)`: the last few before a rollout, and its own."""

    def __init__(self, spaces: Spaces, terms: Sequence[str], learned: bool, ends: bool) -> None:
        super().__init__()
        self.spaces = spaces
        self.terms = [Expression(text, "data.reward") for text in terms]
        width = spaces.observation.size + spaces.action.size
        self.rest = Head(width) if learned else None
        self.ends = Head(width) if ends else None

    def parts(self, frames: Tensor) -> dict[str, Tensor]:
        """Each term of the reward, by its text."""
        zero = frames.new_zeros(frames[..., PAST:, 0].shape)
        parts: dict[str, Tensor] = {}
        values = _with_values(frames, self.spaces)
        for term in self.terms:
            parts[term.text] = parts.get(term.text, zero) + _value(term, self.spaces, values)
        if self.rest:
            parts[LEARNED] = self.rest(frames[..., PAST - 1 : -1, :], frames[..., PAST:, :])
        return parts or {"0": zero}

    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack(list(self.parts(frames).values())).sum(0)

    def ending(self, frames: Tensor) -> Tensor:
        """The probability that each step is a true end."""
        if self.ends is None:
            return frames.new_zeros(frames[..., PAST:, 0].shape)
        return torch.sigmoid(self.ends(frames[..., PAST - 1 : -1, :], frames[..., PAST:, :]))


def fit_reward(log: PlantLog, dynamics: Dynamics, formula: str | None, steps: int) -> Reward:
    """A network learns whatever the usable terms of the formula leave of the logged reward."""
    rows = thinned(log.with_history(PAST if formula else 1), 50_000)
    frames = torch.cat([log.windows(rows, PAST), _next_frames(log, dynamics, rows)[:, None]], 1)
    terms = Expression(formula, "data.reward").terms() if formula else []
    usable = [term.text for term in terms if _is_usable(term, log, frames)]
    reward = Reward(log.spaces, usable, learned=False, ends=False)
    before, after = frames[:, -2], frames[:, -1]
    if len(usable) < len(terms) or not terms:
        rest = log.rewards[rows] - reward(frames)[:, 0]
        reward.rest = Head(log.width).fit(before, after, rest, steps, flags=False)
    if log.terminated[rows].any():
        reward.ends = Head(log.width).fit(before, after, log.terminated[rows], steps, flags=True)
    return reward


def _next_frames(log: PlantLog, dynamics: Dynamics, rows: Tensor) -> Tensor:
    """With the members' mean in place of what follows a true end, where a log may have a filler."""
    frames, ends = log.next_frames[rows], log.terminated[rows].nonzero()[:, 0]
    predicted = predict(dynamics, log.windows(rows[ends], dynamics.memory), log.actions[rows[ends]])
    frames[ends[:, None], log.predicted] = predicted.mean(0)[:, log.predicted]
    return frames


def _is_usable(term: Expression, log: PlantLog, frames: Tensor) -> bool:
    """Whether the simulator has what a term reads, and the term has a slope to follow."""
    places = [_place(variable, shift, log.spaces) for variable, shift in term.reads]
    if not all(place and 0 <= place[0] <= PAST for place in places):
        return False
    moved = [
        place
        for place in places
        if place and (place[1] in log.predicted or place[1] >= log.readings)
    ]
    probe = _with_values(frames, log.spaces).clone().requires_grad_()
    values = _value(term, log.spaces, probe)
    if not moved or values.std() == 0:
        return True
    if not values.requires_grad:
        return False
    slopes = torch.autograd.grad(values.sum(), probe)[0]
    return any(bool(slopes[:, frame, column].any()) for frame, column in moved)


@lru_cache(256)
def _place(variable: Variable, shift: int, spaces: Spaces) -> tuple[int, int] | None:
    """The frame and the column that hold a variable for the first step."""
    if variable.text is not None:
        return None
    observation, action = spaces.observation, spaces.action
    name = variable.column if variable.entry is None else f"{variable.column}[{variable.entry}]"
    if len(found := entries_named(name, action.labels)) == 1:
        return PAST + shift, observation.size + found[0]
    found = entries_named(name, reading_names(observation))
    return (PAST - 1 + shift, found[0]) if len(found) == 1 else None


def _with_values(frames: Tensor, spaces: Spaces) -> Tensor:
    """A formula reads a choice as the value that was chosen."""
    readings, actions = frames.tensor_split([spaces.observation.size], -1)
    return torch.cat([readings, spaces.action.decode(actions, torch)], -1)


def _value(term: Expression, spaces: Spaces, frames: Tensor) -> Tensor:
    def lookup(variable: Variable, shift: int) -> Tensor:
        place = _place(variable, shift, spaces)
        assert place is not None
        return frames.narrow(-2, place[0], frames.shape[-2] - PAST)[..., place[1]]

    value: Tensor = term.value(lookup, TORCH)
    return value
