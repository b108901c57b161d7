"""What pretraining and fine-tuning share around their trainers. A reused stage needs no torch."""

import logging
from collections.abc import Callable
from typing import Any

from rlpipe.config.hooks import ValidationRewardSettings
from rlpipe.config.stage import FinetuneStage, Section
from rlpipe.stages.base import Run, TrainingResult
from rlpipe.store.artifact import Recipe
from rlpipe.store.store import Workspace
from rlpipe.training.handoff import Inputs

logger = logging.getLogger(__name__)


def section_of(run: Run, stage: str) -> Section:
    section: Section = getattr(run.settings, stage)
    return section


def settings_that_matter(run: Run, stage: str, fresh: bool) -> dict[str, Any]:
    section = section_of(run, stage)
    return {
        "seed": run.settings.seed,
        "holdout": run.settings.holdout,
        **run.kind.training_identity(section, fresh),
        section.stage: section.as_json("start"),
    }


def train(run: Run, recipe: Recipe, inputs: Inputs) -> TrainingResult:
    def make(workspace: Workspace) -> dict[str, Any]:
        from rlpipe.stages.learn import learn

        return learn(run, section_of(run, recipe.stage), inputs, workspace, recipe)

    return built(run, recipe, make)


def built(run: Run, recipe: Recipe, make: Callable[[Workspace], dict[str, Any]]) -> TrainingResult:
    result = run.build(recipe, make, TrainingResult)
    for warning in result.warnings:
        logger.warning("%s: %s", recipe.stage, warning)
    return result


def curve_episodes(run: Run, stage: str) -> int:
    """How many episodes the stage's curve and hooks run."""
    if run.settings.env is None:
        return 0
    section = section_of(run, stage)
    total = section.ticks
    evaluating = [hook for hook in section.hooks if isinstance(hook, ValidationRewardSettings)]
    evaluating = [hook for hook in evaluating if hook.env is None]
    hooks = sum((-(-total // h.interval) + h.at_start) * h.episodes for h in evaluating)
    if not section.eval_interval:
        return hooks
    points = -(-total // section.eval_interval) + isinstance(section, FinetuneStage)
    return points * section.eval_episodes + hooks
