"""What pretraining and fine-tuning share around their trainers. A reused stage needs no torch."""

import logging
import time
from pathlib import Path
from typing import Any

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.envs.identity import env_identity
from rlpipe.policy.header import POLICY_FILE
from rlpipe.stages.base import BEST_POLICY_FILE, Run, TrainingResult
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Workspace
from rlpipe.training.handoff import continued_header, fresh_header

logger = logging.getLogger(__name__)

Section = OfflineSettings | OnlineSettings


def settings_that_matter(
    settings: PipelineSettings, section: Section, fresh: bool
) -> dict[str, Any]:
    plays = isinstance(section, OnlineSettings) or section.eval_interval
    return {
        "seed": settings.seed,
        "gamma": settings.gamma,
        "holdout": settings.holdout,
        "network": settings.network.as_json() if fresh else None,
        "env": env_identity(settings.env) if settings.env and plays else None,
        section.stage: section.as_json("start"),
    }


def train(
    run: Run, section: Section, recipe: Recipe, dataset: Artifact, start: Path | None = None
) -> TrainingResult:
    began = time.perf_counter()

    def make(workspace: Workspace) -> dict[str, Any]:
        log = Dataset(dataset.path)
        if start:
            header = continued_header(run.settings, section.algorithm, log, start)
        else:
            header = fresh_header(run.settings, section.algorithm, log)
        from rlpipe.stages.learn import learn

        return learn(run, section, log, header, start, workspace)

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
    """How many episodes the stage's curve plays."""
    if not section.eval_interval:
        return 0
    points = -(-total // section.eval_interval) + isinstance(section, OnlineSettings)
    return points * section.eval_episodes
