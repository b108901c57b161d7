"""What pretraining and fine-tuning share around their trainers. A reused stage needs no torch."""

import logging
import time
from pathlib import Path
from typing import Any

from rlpipe.config.hooks import CustomHookSettings, ValidationRewardSettings
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.envs.identity import env_identity, source_digest
from rlpipe.policy.header import POLICY_FILE, Header
from rlpipe.stages.base import BEST_POLICY_FILE, Run, TrainingResult
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Workspace
from rlpipe.training.handoff import check_actions, continued_header, fresh_header

logger = logging.getLogger(__name__)

Section = OfflineSettings | OnlineSettings


def settings_that_matter(
    settings: PipelineSettings, section: Section, fresh: bool
) -> dict[str, Any]:
    plays = isinstance(section, OnlineSettings) or section.eval_interval or _plays(section)
    return {
        "seed": settings.seed,
        "gamma": settings.gamma,
        "holdout": settings.holdout,
        "network": settings.network.as_json() if fresh else None,
        "env": env_identity(settings.env) if settings.env and plays else None,
        "code": _users_code(settings, section),
        section.stage: section.as_json("start"),
    }


def _plays(section: Section) -> list[ValidationRewardSettings]:
    return [hook for hook in section.hooks if isinstance(hook, ValidationRewardSettings)]


def _users_code(settings: PipelineSettings, section: Section) -> list[str | None]:
    """The digests of the modules that hold the user's networks and hooks."""
    names = {
        f"{section.stage}.hooks.{place}": hook.name
        for place, hook in enumerate(section.hooks)
        if isinstance(hook, CustomHookSettings)
    }
    if settings.network.factory:
        names["network.factory"] = settings.network.factory
    return [source_digest(name, key, settings) for key, name in names.items()]


def header_for(
    settings: PipelineSettings, section: Section, log: Dataset, start: Path | None
) -> Header:
    check_actions(section, log.spaces)
    if start:
        return continued_header(settings, section.algorithm, log, start)
    return fresh_header(settings, section.algorithm, log)


def train(
    run: Run, section: Section, recipe: Recipe, dataset: Artifact, start: Path | None = None
) -> TrainingResult:
    began = time.perf_counter()

    def make(workspace: Workspace) -> dict[str, Any]:
        log = Dataset(dataset.path)
        header = header_for(run.settings, section, log, start)
        from rlpipe.stages.learn import check_section, learn

        if section.stage == "pretrain" and run.settings.env and run.settings.finetune:
            check_actions(run.settings.finetune, log.spaces)
            check_section(run.settings.finetune)
        return learn(
            run, section, log, header, start, workspace, f"{section.stage}-{recipe.identity}"
        )

    artifact, reused = run.store.build(recipe, make)
    result = result_of(artifact, reused, time.perf_counter() - began)
    for warning in result.warnings:
        logger.warning("%s: %s", section.stage, warning)
    return result


def result_of(artifact: Artifact, reused: bool = True, seconds: float = 0.0) -> TrainingResult:
    has_best = BEST_POLICY_FILE in artifact.manifest.files
    return TrainingResult(
        artifact=artifact,
        path=str(artifact.path),
        reused=reused,
        seconds=seconds,
        policy=str(artifact.path / POLICY_FILE),
        best_policy=str(artifact.path / BEST_POLICY_FILE) if has_best else None,
        **artifact.manifest.summary,
    )


def curve_episodes(section: Section, total: int) -> int:
    """How many episodes the stage's curve and hooks play."""
    hooks = sum((-(-total // h.interval) + h.at_start) * h.episodes for h in _plays(section))
    if not section.eval_interval:
        return hooks
    points = -(-total // section.eval_interval) + isinstance(section, OnlineSettings)
    return points * section.eval_episodes + hooks
