"""Fine-tuning: a dataset, a checkpoint and the environment in, a checkpoint and its frames out."""

from rlpipe.config.stage import FinetuneStage
from rlpipe.errors import InputError
from rlpipe.stages.base import PolicyRef, Run, TrainingResult
from rlpipe.stages.training import curve_episodes, settings_that_matter, train
from rlpipe.store.artifact import Artifact, Recipe


def section_of(run: Run) -> FinetuneStage:
    if run.settings.env is None:
        raise InputError("Fine-tuning needs an environment. Add `env` to the pipeline file.")
    if run.settings.finetune is None:
        raise InputError("This pipeline has no fine-tuning: `finetune` is null.")
    return run.settings.finetune


def recipe(run: Run, dataset: Artifact, start: PolicyRef | None) -> Recipe:
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    if start:
        inputs["start"] = start.content
        if start.origin:
            parents["start"] = start.origin
    settings = settings_that_matter(run, section_of(run), fresh=start is None)
    return Recipe("finetune", settings, inputs, parents)


def finetune(run: Run, dataset: Artifact, start: PolicyRef | None) -> TrainingResult:
    """With no `start`, the networks begin from nothing."""
    return train(
        run, section_of(run), recipe(run, dataset, start), dataset, start.path if start else None
    )


def simulator_steps(run: Run, episode_steps: int) -> int:
    """At most, if no episode is longer than `episode_steps`."""
    section = section_of(run)
    return section.frames + curve_episodes(section, section.frames) * episode_steps
