"""What `algorithm: auto` chooses from the log and the task, and why. Needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlpipe.config.algorithms import (
    FinetuneAuto,
    FinetuneReBRAC,
    FinetuneSAC,
    PretrainAuto,
    PretrainBC,
    PretrainIQL,
)
from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.policy.header import Label, read_header

_FEW_EPISODES, _FEW_ROWS = 100, 50_000
_LEAST_CORRELATION = 0.8
_LEAST_SMOOTHED, _MOST_SMOOTHED = 4, 10
_LONG_EPISODE = 500
"""Such a one can fail without ending, as when a runner flips over, and a candidate gets few."""

_Settings = dict[str, Any]
_IQL: _Settings = {"learning_rate": 1e-3}
_REFINED = _IQL | {"deviation": 0.75}
_REBRAC: _Settings = {
    "learning_rate": 1e-3,
    "updates_per_frame": 2,
    "offline_fraction": 0.6,
    "final_offline_fraction": 0.1,
    "average_rate": 0.002,
}
_BOLD = _REBRAC | {"deviation": 1.5, "guard": {"radius": 0.15}}
_CAUTIOUS = _REBRAC | {
    "deviation": 0.8,
    "n_step": 4,
    "exploration_noise": 0.05,
    "optimizers": {"actor": {"learning_rate": 3e-4}},
}
_FOR_DEMONSTRATIONS = _CAUTIOUS | {
    "deviation": 0.3,
    "target_noise": 0.05,
    "n_step": 10,
    "updates_per_frame": 1,
    "offline_fraction": 0.3,
}


class Choice(NamedTuple):
    section: OfflineSettings | OnlineSettings
    reason: str | None = None
    """For the user. None where the pipeline file made the choice."""


def choose(
    section: OfflineSettings | OnlineSettings,
    pipeline: EpisodicPipeline,
    log: Dataset,
    start: Path | None,
) -> Choice:
    """What the section itself gives is laid over what is chosen."""
    if isinstance(section, PretrainAuto):
        kind, settings, reason = _pretraining(section, pipeline, log)
        return Choice(section.as_section(kind, settings), reason)
    if not isinstance(section, FinetuneAuto):
        return Choice(section)
    kind, settings, reason = _finetuning(pipeline, log, start)
    chosen = section.as_section(kind, settings)
    long = settings is _BOLD and np.median(log.episodes["length"]) >= _LONG_EPISODE
    if (long or settings is _CAUTIOUS) and chosen.guard and chosen.guard.can_fail is None:
        guard = chosen.guard.model_copy(update={"can_fail": True})
        chosen = chosen.model_copy(update={"guard": guard})
    return Choice(chosen, reason)


_Chosen = tuple[Any, _Settings, str]


def _pretraining(section: PretrainAuto, pipeline: EpisodicPipeline, log: Dataset) -> _Chosen:
    if why := _not_tuned_for(pipeline, log):
        return PretrainIQL, {}, f"IQL, since {why}"
    if steps := _smoothing_for_demonstrations(log):
        reason = (
            f"cloning of each {steps} actions' mean, since {len(log.episodes)} episodes of "
            "smooth actions are too few to learn values from"
        )
        return PretrainBC, {"smoothing": steps, "observation_noise": 0.05}, reason
    # The curve can undo a harmful refinement only if it has a point before that begins.
    if pipeline.env and 0 < 2 * section.eval_interval <= section.steps:
        return PretrainIQL, _REFINED, "IQL, refined as far as the curve shows a gain"
    if not _can_fail(log):
        return PretrainIQL, _REFINED, "IQL, refined, since no logged episode ends in a failure"
    return PretrainIQL, _IQL, "IQL, not refined, since episodes can fail and no curve checks it"


def _finetuning(pipeline: EpisodicPipeline, log: Dataset, start: Path | None) -> _Chosen:
    if not (start and len(log.table)):
        return FinetuneSAC, {}, f"SAC, since there is no {'log' if start else 'pretraining'}"
    if read_header(start, Label).algorithm == "imitation":
        return FinetuneSAC, {}, "SAC, since the start copies your policy and not the log"
    if why := _not_tuned_for(pipeline, log):
        return FinetuneSAC, {}, f"SAC, since {why}"
    if steps := _smoothing_for_demonstrations(log):
        reason = "ReBRAC in small steps, since the log is a few demonstrations"
        return FinetuneReBRAC, _FOR_DEMONSTRATIONS | {"smoothing": steps}, reason
    if _can_fail(log):
        return FinetuneReBRAC, _CAUTIOUS, "ReBRAC near the tried actions, since episodes can fail"
    return FinetuneReBRAC, _BOLD, "ReBRAC in large steps, since no logged episode ends in a failure"


def _not_tuned_for(pipeline: EpisodicPipeline, log: Dataset) -> str | None:
    causes = {
        "the action has choices": log.spaces.action.kind != "continuous",
        "the observations have images": bool(log.spaces.observation.images),
        "the policy has a history": getattr(pipeline, "history", 1) != 1,
        "the task has limits": bool(getattr(pipeline, "limits", None)),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def _can_fail(log: Dataset) -> bool:
    """Whether any episode has a true end. Nothing tells a success from a failure, so both count."""
    return bool(log.terminated(log.episodes).any())


def _smoothing_for_demonstrations(log: Dataset) -> int | None:
    """For a few episodes of slow movements, as a person makes: the steps that stay alike."""
    if len(log.episodes) > _FEW_EPISODES or len(log.table) > _FEW_ROWS:
        return None
    actions = np.asarray(log.table[:, log.layout.action], float)
    actions = (actions - actions.mean(0)) / (actions.std(0) + 1e-12)
    episode = np.repeat(np.arange(len(log.episodes)), log.episodes["length"])
    steps = 1
    while steps < _MOST_SMOOTHED and (same := episode[steps:] == episode[:-steps]).any():
        change = np.square(actions[steps:] - actions[:-steps])[same].mean()
        if change >= 2 * (1 - _LEAST_CORRELATION) * np.square(actions).mean():
            break
        steps += 1
    return steps if steps >= _LEAST_SMOOTHED else None
