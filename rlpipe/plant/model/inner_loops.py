"""A second kind of member, for actions that are the setpoints of inner loops, as a thermostat's is.

A reading goes to its setpoint, as far as an effort between two bounds can take it. Left alone it
drifts with the present values and with a fading mean of their past, as a room does with its walls.
Other readings follow that effort, at a rate that depends on the loads.

Under a schedule every load foretells the action, and a freer model would share the action's effect
out among them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlpipe.plant.model.descent import descend
from rlpipe.plant.model.ensemble import Ensemble, hinges
from rlpipe.plant.model.fitting import assembled
from rlpipe.plant.model.regression import Regression

_BATCH, _SPARSITY = 256, 1e-2
_NEAR, _MOST_COLUMNS, _LEAST_ROWS = 0.15, 50, 1_000
_FADING = 3
"""The time constants that fit in the window."""


def inner_loops(regression: Regression) -> Tensor:
    """Each amount that a predicted reading meets in a fifth of the steps, and that reading."""
    log = regression.log
    if log.roles.pairs or regression.width > _MOST_COLUMNS or len(regression.rows) < _LEAST_ROWS:
        return torch.zeros(0, 2)
    amounts = log.actions[:, : len(log.spaces.action.amounts)]
    readings = log.next_frames[:, log.predicted]
    apart = (amounts[:, :, None] - readings[:, None]).abs().kthvalue(log.size // 5, 0).values
    near = (apart == apart.amin(1, keepdim=True)) & (apart < _NEAR * readings.std(0))
    return (near & (near.cumsum(0) == 1) & (near.cumsum(1) == 1)).nonzero()


def fit_inner_loops(regression: Regression, counts: Tensor, steps: int) -> Ensemble:
    """The features are the readings, each column's present and past, and the setpoints' errors."""
    log, scale, (actions, held) = regression.log, regression.scale, inner_loops(regression).T
    members, outputs, loops, picks = len(counts), len(scale), len(held), regression.centre.numel()
    presents = torch.eye(picks)[:, regression.places[-1]] / scale
    errors = torch.eye(picks)[:, actions - log.actions.shape[1]] / scale[held] - presents[:, held]
    columns, means = regression.fading(regression.lags / _FADING)
    used = ~torch.isin(columns, log.readings + actions)
    summary = torch.cat([presents, *means[:, :, used], errors], 1)
    is_load = torch.isin(columns[used], torch.tensor(log.roles.loads))[:, None]
    own = torch.eye(outputs)[held]
    follows, features = 1 - own.sum(0), regression.inputs @ summary

    drifts, rates = (torch.zeros(members, n * len(is_load), outputs) for n in (2, 1))
    kept, levels = torch.zeros(members, outputs), torch.zeros(members, 1, outputs)
    effects, speeds = torch.zeros(members, loops, outputs), torch.ones(members, loops)
    bounds = torch.tensor([0.5, -0.5]).repeat_interleave(loops).repeat(members, 1, 1)

    def layers() -> list[Tensor]:
        """The linear part's weights and bias, and the hinges'. Bounds must learn quickly."""
        drift = torch.cat([(kept * follows).diag_embed(), drifts], 1)
        efforts = torch.cat([drift[..., held], -speeds.diag_embed()], 1).repeat(1, 1, 2)
        corners = 4 * bounds - (speeds * (regression.centre @ errors)).repeat(1, 2)[:, None]
        gates = pad(rates * is_load * follows, (0, 0, outputs, len(is_load) + loops))
        last = effects * follows - own
        linear = [pad(drift, (0, 0, 0, loops)), levels * follows + 4 * bounds[..., :loops] @ own]
        return [*linear, torch.cat([efforts, gates], 2), corners, torch.cat([last, -last], 1)]

    def loss(step: int) -> Tensor:
        seen, (direct, bias, *network) = features[batches[step]], layers()
        missed = bias + seen @ direct + hinges(seen, network) - regression.targets[batches[step]]
        penalty = _SPARSITY * torch.cat([drifts, rates], 1).abs().sum()
        return (missed.square().mean(1) + 1e-4).log().sum() / 2 + penalty

    shares = counts[:, regression.block] + 1e-9
    batches = torch.multinomial(shares, steps * _BATCH, replacement=True).chunk(steps, 1)
    for _ in descend([drifts, rates, kept, levels, effects, speeds, bounds], loss, steps, 2e-2):
        pass
    direct, bias, hidden, corners, last = (each.detach() for each in layers())
    efforts, gates = hidden.tensor_split([2 * loops], 2)
    hidden = torch.cat([efforts, gates @ regression.to_readings.sign()], 2)
    return assembled(
        regression,
        regression.solve(counts, regression.targets.expand(members, -1, -1)),
        regression.unscaled(torch.cat([direct, bias], 1), summary),
        [summary @ hidden, corners, last @ regression.to_readings],
        hinged=True,
    )
