"""Pretraining: a dataset in, a checkpoint out."""

from rlpipe.config.stage import PretrainStage
from rlpipe.errors import InputError
from rlpipe.stages.base import Run, TrainingResult
from rlpipe.stages.training import curve_episodes, settings_that_matter, train
from rlpipe.store.artifact import Artifact, Recipe


def section_of(run: Run) -> PretrainStage:
    if run.settings.pretrain is None:
        raise InputError(
            "This pipeline has no pretraining: `pretrain` is null, in it or its recipe."
        )
    return run.settings.pretrain


def recipe(run: Run, dataset: Artifact) -> Recipe:
    return Recipe(
        "pretrain",
        settings_that_matter(run, section_of(run), fresh=True),
        inputs={"dataset": dataset.content},
        parents={"dataset": dataset.reference},
    )


def pretrain(run: Run, dataset: Artifact) -> TrainingResult:
    return train(run, section_of(run), recipe(run, dataset), dataset)


def simulator_steps(run: Run, episode_steps: int) -> int:
    """At most, if no episode is longer than `episode_steps`."""
    section = section_of(run)
    return curve_episodes(section, section.steps) * episode_steps if run.settings.env else 0
