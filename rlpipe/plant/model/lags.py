"""How many steps of the past a log's plant remembers."""

import math

import torch

from rlpipe.data.dataset import Dataset
from rlpipe.plant.log import PlantLog, learning_rows, thinned
from rlpipe.plant.model.free_runs import FreeRuns
from rlpipe.plant.model.regression import BLOCKS, Regression, solve
from rlpipe.plant.roles import Roles

LAGS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)
MOST_INPUTS = 2_000
_FOR_A_LOOP, _AFTER_A_PROBE = 8, 24
"""Beside a probe's few rows, the many quiet ones would make a short memory seem enough."""
_INTEGRATING, _RUNS_AWAY, _GOOD = 1.005, 10.0, 0.01


def lags_needed(dataset: Dataset, roles: Roles) -> int:
    """For `history: auto`. A controller that moves bit by bit has a memory of its own."""
    if len(dataset.table) < 100:
        return 1
    log = PlantLog(dataset, learning_rows(dataset), roles)
    if _is_markov(log):
        return 1
    least = min(_FOR_A_LOOP if log.smooth else 1, max(2, int(log.left.median())))
    return max(least, _fewest(log, 0.01, 1e-4))


def lags_of_model(log: PlantLog) -> int:
    # Where little changes in a step, a short dead time would pass for none.
    if not log.smooth and _is_markov(log):
        return 1
    # A linear model may need fewer than one whose response is curved.
    least = _AFTER_A_PROBE if log.probed.any() else _FOR_A_LOOP
    # In an almost exact log, spare lags gain next to nothing with huge weights that cancel.
    lags = max(most_lags(log, least), _fewest(log, 0.002, 1e-2))
    if not _is_unstable(_regression(log, lags)):
        return lags
    # That may be the plant, but spare lags can also learn the inverse of its controller.
    errors = {n: _free_run_error(_regression(log, n)) for n in {*_choices(log)[1:], lags}}
    sound = [n for n, error in errors.items() if error <= _RUNS_AWAY * min(errors.values())]
    # The logged actions may cancel such a pole for a while, so a good stable model comes first.
    good = [n for n, error in errors.items() if n in sound or error < _GOOD]
    sound = [n for n in good if not _is_unstable(_regression(log, n))] or sound
    return min(sound, key=lambda n: abs(math.log(n / lags)), default=lags)


def _plain(regression: Regression) -> torch.Tensor:
    return regression.solve(torch.ones(1, BLOCKS), regression.targets[None])


def _is_unstable(regression: Regression) -> bool:
    return float(regression.radius(regression.unscaled(_plain(regression))[0])) > _INTEGRATING


def _free_run_error(regression: Regression) -> float:
    free, (linear,) = FreeRuns(regression), _plain(regression)
    hidden = torch.zeros(regression.summary().shape[1], 1)
    runs = free.drawn(torch.ones(BLOCKS), 200, 24)
    return free.unexplained([linear, hidden, hidden[:1], 0 * linear[:1]], runs)


def most_lags(log: PlantLog, wanted: int) -> int:
    """No more than the log's width, its stretches and its rows allow."""
    most = min(MOST_INPUTS // len(log.seen), int(log.left.median()), log.size // 25)
    return max(1, min(wanted, most))


def _choices(log: PlantLog) -> list[int]:
    return [lags for lags in LAGS if lags <= most_lags(log, LAGS[-1])]


def _regression(log: PlantLog, lags: int) -> Regression:
    return Regression(log, lags, thinned(log.transitions(lags), 400_000 // max(20, len(log.seen))))


def _fewest(log: PlantLog, slack: float, floor: float) -> int:
    """The fewest steps whose held-out error, plus a `floor`, is within this share of the best."""
    choices = _choices(log)
    regression = _regression(log, choices[-1])
    errors = [regression.cross_validate(regression.targets, lags)[0] for lags in choices]
    scores = [float((each + floor).log().mean()) for each in errors]
    enough = (score <= min(scores) + slack for score in scores)
    return next(lags for lags, good in zip(choices, enough, strict=True) if good)


def _is_markov(log: PlantLog) -> bool:
    """Whether the present alone tells the next step. Lags would only stand in for curvature."""
    regression = _regression(log, 1)
    present, targets = regression.features[:, regression.lag == 0], regression.targets
    mixing = torch.randn(present.shape[1], 200, generator=torch.Generator().manual_seed(0))
    curved = (present @ mixing / math.sqrt(len(mixing))).tanh()
    features = torch.cat([present, curved], 1).double()
    gram = features.T @ features + 1e-3 * torch.eye(features.shape[1])
    hat = solve(gram, features.T).T
    leverage = (hat * features).sum(1, keepdim=True)
    # Each row's error, had it been left out.
    errors = (features @ (hat.T @ targets.double()) - targets) / (1 - leverage)
    return bool(errors.square().mean(0).max() < (0.001 if log.smooth else 0.02))
