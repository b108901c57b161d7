"""Pretraining: a dataset in, a checkpoint out."""

from typing import Any

from rlpipe.stages.base import Run, TrainingResult
from rlpipe.stages.training import curve_episodes, settings_that_matter, train
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.training.inputs import Inputs

REVISION = 1


def absent(run: Run) -> str | None:
    if run.settings.pretrain is None:
        return "This pipeline has no pretraining: `pretrain` is null, in it or its recipe."
    return None


def settings(run: Run) -> dict[str, Any]:
    return settings_that_matter(run, "pretrain", fresh=True)


def recipe(run: Run, dataset: Artifact) -> Recipe:
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    return Recipe("pretrain", settings(run), inputs, parents, REVISION)


def pretrain(run: Run, dataset: Artifact) -> TrainingResult:
    return train(run, recipe(run, dataset), Inputs(dataset.path))


def cost(run: Run, episode_steps: int) -> int:
    return curve_episodes(run, "pretrain") * episode_steps
