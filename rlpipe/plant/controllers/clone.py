"""A copy of the controller that wrote the log."""

import torch
from torch import Tensor

from rlpipe.data.dataset import Dataset
from rlpipe.plant.controllers.simple import memory_of, seen_by
from rlpipe.plant.log import PlantLog, learning_rows, thinned
from rlpipe.plant.model.descent import descend
from rlpipe.plant.model.regression import solve
from rlpipe.policy.agent import Agent, frozen_copy
from rlpipe.policy.feedback import FeedbackActor
from rlpipe.policy.history import History

_LAGS = (1, 2, 4, 8)
_LEAST_ROWS = 150
_SPAN = 16
_EXACT, _CLOSE = 0.02, 0.2
_MOST_ROWS, _MOST_FEATURES = 8_000, 150


def feedback_of(agent: Agent) -> FeedbackActor | None:
    """The actor of the amounts, if it has a linear clone."""
    actor = getattr(agent.actor, "amounts", agent.actor)
    return actor if isinstance(actor, FeedbackActor) else None


def examples(
    agent: Agent, log: PlantLog, rows: Tensor, actions: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """What the actor would have seen in these rows, and these or the log's actions in its units."""
    actions = log.decoded(log.next_frames[rows]) if actions is None else actions
    seen, scaler = seen_by(agent, log.windows(rows, memory_of(agent))), agent.scaler
    features = scaler.observation(seen, None if log.masks is None else log.masks[rows])
    return features, scaler.action(actions, seen)


def imitation_loss(agent: Agent, features: Tensor, actions: Tensor, exact: bool = False) -> Tensor:
    """Amounts count by their absolute error, so that an operator's rare moves do not sway them.

    Where their linear clone is `exact` they are left alone, as a network could only add noise.
    """
    amounts, choices = len(agent.scaler.low), agent.scaler.choices
    loss = features.new_zeros(())
    if choices:  # A logged value that the limits forbid teaches nothing.
        chosen = actions[:, amounts:] * features[:, -choices:]
        loss = -(agent.actor.log_probs(features) * chosen).sum(-1).mean()
    if not amounts:
        return loss
    errors = (agent.actor.act(features) - actions)[:, :amounts] * (not exact)
    unit, beta = (feedback.unit, 0.2) if (feedback := feedback_of(agent)) else (1.0, 0.05)
    return loss + torch.nn.functional.smooth_l1_loss(errors / unit, 0 * errors.detach(), beta=beta)


def start_as_clone(agent: Agent, dataset: Dataset, holdout: float) -> None:
    """Give a fresh actor for a plant its linear clone. Any other actor stays as it is."""
    if feedback_of(agent) and len(dataset.table) > 2:
        log = PlantLog(dataset, learning_rows(dataset, holdout))
        fit_linear(agent, log, latest_tuning(agent, log))


def latest_tuning(agent: Agent, log: PlantLog) -> Tensor:
    """The rows since the controller was last retuned, as far as a linear clone can tell."""
    rows = log.rows[log.age >= min(2, int(log.age.max()))]
    if not feedback_of(agent):
        return rows
    tails = [rows[-(len(rows) >> n) :] for n in range(5) if len(rows) >> n >= _LEAST_ROWS]
    if len(tails) < 2:
        return rows
    errors = []
    for tail in tails:
        fit_linear(agent, log, thinned(tail, 2_000))
        errors.append(float(linear_errors(agent, log, thinned(tails[-1], _MOST_ROWS)).mean()))
    return next(
        tail for tail, error in zip(tails, errors, strict=True) if error <= 1.25 * errors[-1] + 0.02
    )


def fit_linear(agent: Agent, log: PlantLog, rows: Tensor) -> None:
    """To single moves, or to their sums over a span if that keeps closer to the logged actions.

    A historian's compression or rounding spoils each move, and hardly their sums.
    """
    rows = thinned(rows, _MOST_ROWS)
    _regress_moves(agent, log, rows, 1)
    if (single := _drift(agent, log, rows).mean()) > _EXACT:
        kept = {name: each.clone() for name, each in agent.actor.state_dict().items()}
        _regress_moves(agent, log, thinned(rows, _MOST_ROWS // 4), _SPAN)
        if not _drift(agent, log, rows).mean() < 0.8 * single:
            agent.actor.load_state_dict(kept)


def _regress_moves(agent: Agent, log: PlantLog, rows: Tensor, span: int) -> None:
    """On as few features as explain them.

    Under feedback the features repeat each other, and a fit to all of them could agree with the
    controller in the log and differ from it everywhere else.
    """
    history, actor, scaler = agent.header.history, feedback_of(agent), agent.scaler
    assert history is not None
    assert actor is not None
    rows = log.following(rows[log.left[rows] >= span], span)
    features, moves = examples(agent, log, rows.flatten())
    features = torch.cat([features[:, : history.size], torch.ones(len(features), 1)], 1)
    amounts, moves = log.actions[rows.flatten(), : actor.actions], moves[:, : actor.actions]
    free = (amounts > scaler.low) & (amounts < scaler.high) & (moves.abs() < 1)
    unit = moves.square().mean(0).sqrt().nan_to_num().clamp_min(1e-3)
    features, moves, free = (
        torch.unflatten(each, 0, rows.shape) for each in (features, moves, free)
    )
    features, weights = features.mean(1), torch.zeros(history.size + 1, actor.actions)
    choices = _feature_sets(history, features.any(0), own_moves=span == 1)
    for action, (move, usable) in enumerate(zip(moves.mean(1).T, free.all(1).T, strict=True)):
        if move[usable].any():
            fits = [_robust_fit(features[usable][:, used], move[usable]) for used in choices]
            enough = 1.05 * min(error for _, error in fits) + 0.01 * move[usable].abs().mean()
            chosen = next(n for n, (_, error) in enumerate(fits) if error <= enough)
            weights[choices[chosen], action] = fits[chosen][0]
    actor.start_as(weights[:-1], weights[-1], unit)


def _feature_sets(history: History, varies: Tensor, own_moves: bool) -> list[Tensor]:
    """From a PI controller's features to all recent ones. The last feature is the constant 1."""
    levels, errors = history.levels, len(history.pairs)
    place = torch.arange(history.size + 1) - levels - errors
    is_level = (place < -errors) | (place >= (history.lags - 1) * levels)
    is_error = (place < 0) & ~is_level
    is_move = (place >= 0) & (place % levels >= history.readings)
    sets = []
    for lags in _LAGS if own_moves else _LAGS[:2]:
        changes = (place >= 0) & (place < lags * levels) & ~is_level & ~(is_move & (lags < 4))
        sets += [is_error | changes] * bool(errors) + [is_error | changes | is_level]
    sets = [used & varies for used in sets]
    return sets[:1] + [used for used in sets[1:] if used.sum() <= _MOST_FEATURES]


@torch.no_grad()
def _drift(agent: Agent, log: PlantLog, rows: Tensor) -> Tensor:
    """How far each amount is from the logged one after a span on the logged readings.

    It is the median, as a share of how far the logged one went.
    """
    span, amounts = min(_SPAN, int(log.left[rows].max())), len(agent.scaler.low)
    rows = thinned(rows[log.left[rows] >= span], 1_000)
    seen, own = log.windows(rows, memory_of(agent)), slice(log.readings, log.readings + amounts)
    for logged in log.next_frames[log.following(rows, span)].unbind(1):
        frame, scaler = logged.clone(), agent.scaler
        frame[:, own] = scaler.applied(agent.actor.clone(scaler.observation(seen)), seen)[
            :, :amounts
        ]
        seen = torch.cat([seen[:, 1:], frame[:, None]], 1)
    went = (logged - log.frames[rows])[:, own].abs().mean(0).clamp_min(1e-12)
    return (frame - logged)[:, own].abs().median(0).values / went


def _robust_fit(features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Reweighted least squares, and its mean absolute error.

    The scale of an outlier comes from the rows in which the action moved. So a command that is
    rounded, and mostly stands still, is still fitted by its mean.
    """
    features, target, weight = features.double(), target.double(), torch.ones(len(target), 1)
    ridge, moved = 1e-7 * len(target) * torch.eye(features.shape[1]), target != 0
    for _ in range(12):
        weighted = (features * weight).T
        solved = solve(weighted @ features + ridge, weighted @ target)
        errors = (features @ solved - target).abs()
        weight = 1 / (1 + (errors / (3 * errors[moved].median() + 1e-9)).square())[:, None]
    return solved.float(), errors.mean()


def fit_clone(agent: Agent, log: PlantLog, rows: Tensor, steps: int, noisy: bool = False) -> None:
    """The whole actor, where a linear clone is not exact. A `noisy` one learns its spread too."""
    features, actions = examples(agent, log, thinned(rows, 50_000))
    if feedback_of(agent):
        fit_linear(agent, log, rows)
    if (exact := _is_exact(agent, log, rows)) and not agent.scaler.choices:
        return

    def loss(_: int) -> Tensor:
        drawn = torch.randint(len(features), (256,))
        seen, taken = features[drawn], actions[drawn]
        error = imitation_loss(agent, seen, taken, exact)
        return error - 0.01 * agent.actor.imitation_log_prob(seen, taken).mean() if noisy else error

    for _ in descend(agent.actor.parameters(), loss, steps, 3e-3):
        pass


def is_linear(agent: Agent, dataset: Dataset, holdout: float) -> bool:
    """Whether the agent's linear clone explains the latest rows that it may learn from."""
    if not feedback_of(agent):
        return False
    log, on_cpu = PlantLog(dataset, learning_rows(dataset, holdout)), frozen_copy(agent).cpu()
    return _is_exact(on_cpu, log, log.rows[-max(_LEAST_ROWS, log.size // 16) :])


def _is_exact(agent: Agent, log: PlantLog, rows: Tensor) -> bool:
    """Whether a linear clone takes the logged amounts in most rows, but for rounding.

    Errors that cancel over a span are the log's own, and a network should not learn them.
    """
    if not feedback_of(agent):
        return False
    errors = linear_errors(agent, log, thinned(rows, _MOST_ROWS)).quantile(0.7, dim=0)
    drift = _drift(agent, log, rows)
    return bool((((errors <= 0.05) | (drift <= errors / 2)) & (drift <= _CLOSE)).all())


@torch.no_grad()
def is_faithful(agent: Agent, log: PlantLog, rows: Tensor) -> bool:
    """Whether the clone takes the logged action in most rows, whatever people did in the others."""
    if _is_exact(agent, log, rows) and not agent.scaler.choices:
        return True
    features, actions = examples(agent, log, thinned(rows, _MOST_ROWS))
    close = (agent.actor.act(features) - actions).abs() <= 0.1 * actions.std(0)
    return bool(close.all(1).float().mean() > 0.5 + 0.4 * bool(agent.scaler.choices))


@torch.no_grad()
def linear_errors(agent: Agent, log: PlantLog, rows: Tensor) -> Tensor:
    """How far the linear clone's amounts are from the logged ones, in mean logged moves."""
    seen, scaler = log.windows(rows, memory_of(agent)), agent.scaler
    cloned = scaler.applied(agent.actor.clone(scaler.observation(seen)), seen)
    usual = log.moves[rows].abs().mean(0).clamp_min(1e-12)
    return ((cloned - log.actions[rows]).abs() / usual)[:, : len(scaler.low)]
