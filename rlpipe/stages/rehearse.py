"""Rehearsal: fine-tuning in the learned simulator, before the pipeline's own environment."""

from dataclasses import replace
from typing import Any

from rlpipe.stages import finetune as finetuning
from rlpipe.stages.base import PolicyRef, Run, TrainingResult
from rlpipe.store.artifact import Artifact, Recipe


def absent(run: Run) -> str | None:
    return None if getattr(run.settings, "rehearse", None) else "This pipeline has no `rehearse`."


def without_env(run: Run) -> Run:
    section = getattr(run.settings, "rehearse", None)
    return replace(run, settings=run.settings.changed(env=None, finetune=section, rehearse=None))


def settings(run: Run) -> dict[str, Any]:
    return finetuning.settings(without_env(run))


def recipe(run: Run, dataset: Artifact, start: PolicyRef | None, simulator: Artifact) -> Recipe:
    return finetuning.recipe(without_env(run), dataset, start, simulator)


def rehearse(
    run: Run, dataset: Artifact, start: PolicyRef | None, simulator: Artifact
) -> TrainingResult:
    return finetuning.finetune(without_env(run), dataset, start, simulator)


def cost(run: Run, episode_steps: int) -> int:
    return 0
