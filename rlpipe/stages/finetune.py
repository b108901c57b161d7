"""Fine-tuning: a dataset, a checkpoint and the environment in, a checkpoint and its frames out."""

from typing import Any

from rlpipe.stages.base import PolicyRef, Run, TrainingResult
from rlpipe.stages.training import (
    curve_episodes,
    result_of,
    section_of,
    settings_that_matter,
    train,
)
from rlpipe.store.artifact import Artifact, Recipe

__all__ = ["absent", "cost", "finetune", "recipe", "result_of", "settings"]


def absent(run: Run) -> str | None:
    if run.settings.env is None:
        return "Fine-tuning needs an environment. Add `env` to the pipeline file."
    if run.settings.finetune is None:
        return "This pipeline has `finetune: null`. Remove that line to fine-tune."
    return None


def settings(run: Run, fresh: bool | None = None) -> dict[str, Any]:
    fresh = run.settings.pretrain is None if fresh is None else fresh
    return settings_that_matter(run, "finetune", fresh)


def recipe(run: Run, dataset: Artifact, start: PolicyRef | None) -> Recipe:
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    if start:
        inputs["start"] = start.content
        if start.origin:
            parents["start"] = start.origin
    return Recipe("finetune", settings(run, fresh=start is None), inputs, parents)


def finetune(run: Run, dataset: Artifact, start: PolicyRef | None) -> TrainingResult:
    """With no `start`, the networks begin from nothing."""
    return train(run, recipe(run, dataset, start), dataset, start.path if start else None)


def cost(run: Run, episode_steps: int) -> int:
    return section_of(run, "finetune").ticks + curve_episodes(run, "finetune") * episode_steps
