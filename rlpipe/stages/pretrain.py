"""Pretraining: a dataset in, a checkpoint out."""

from functools import partial
from typing import Any

from rlpipe.stages import imitate
from rlpipe.stages.base import Run, TrainingResult
from rlpipe.stages.training import built, curve_episodes, settings_that_matter, train
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.training.inputs import Inputs
from rlpipe.validation.own_policy import OwnPolicy

REVISION = 1


def imitated(run: Run) -> OwnPolicy | None:
    """The user's own policy, if this stage copies that and does not learn from the log."""
    return OwnPolicy.to_start_from(run.settings)


def absent(run: Run) -> str | None:
    if run.settings.pretrain is None and not imitated(run):
        return "This pipeline has no pretraining: `pretrain` is null, in it or its recipe."
    return None


def settings(run: Run) -> dict[str, Any]:
    if own := imitated(run):
        return imitate.settings(run, own)
    return settings_that_matter(run, "pretrain", fresh=True)


def recipe(run: Run, dataset: Artifact) -> Recipe:
    if own := imitated(run):
        return imitate.recipe(run, dataset, own)
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    return Recipe("pretrain", settings(run), inputs, parents, REVISION)


def pretrain(run: Run, dataset: Artifact) -> TrainingResult:
    if own := imitated(run):
        return built(run, recipe(run, dataset), partial(imitate.imitate, run, dataset, own))
    return train(run, recipe(run, dataset), Inputs(dataset.path))


def cost(run: Run, episode_steps: int) -> int:
    episodes = imitate.episodes(run) if imitated(run) else curve_episodes(run, "pretrain")
    return episodes * episode_steps
