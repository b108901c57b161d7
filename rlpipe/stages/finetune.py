"""Fine-tuning: a dataset, a checkpoint and the environment in, a checkpoint and its frames out."""

from typing import Any

from rlpipe.stages.base import PolicyRef, Run, TrainingResult
from rlpipe.stages.rescue import rescue_frames
from rlpipe.stages.training import curve_episodes, section_of, settings_that_matter, train
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.runs import run_keys
from rlpipe.training.handoff import Inputs

REVISION = 3


def absent(run: Run) -> str | None:
    if run.settings.env is None and not run.settings.learns_simulator:
        return "Fine-tuning needs an environment. Add `env` or `simulator` to the pipeline file."
    if run.settings.finetune is None:
        return "This pipeline has `finetune: null`. Remove that line to fine-tune."
    return None


def settings(run: Run, fresh: bool | None = None) -> dict[str, Any]:
    fresh = run.settings.pretrain is None if fresh is None else fresh
    return settings_that_matter(run, "finetune", fresh)


def uses_simulator(run: Run) -> bool:
    return run.settings.env is None or section_of(run, "finetune").needs_simulator


def recipe(
    run: Run, dataset: Artifact, start: PolicyRef | None, simulator: Artifact | None = None
) -> Recipe:
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    if start:
        inputs["start"] = start.content
        if start.origin:
            parents["start"] = start.origin
    if simulator and uses_simulator(run):
        inputs["simulator"], parents["simulator"] = simulator.content, simulator.reference
    return Recipe("finetune", settings(run, fresh=start is None), inputs, parents, REVISION)


def finetune(
    run: Run, dataset: Artifact, start: PolicyRef | None, simulator: Artifact | None = None
) -> TrainingResult:
    """With no `start`, the networks begin from nothing."""
    folder = simulator.path if simulator and uses_simulator(run) else None
    inputs = Inputs(dataset.path, start.path if start else None, folder)
    wanted = recipe(run, dataset, start, simulator)
    if run.settings.env:
        rescue_frames(run.store, run_keys(run.store, run.settings.name), resuming=wanted.reference)
    return train(run, wanted, inputs)


def cost(run: Run, episode_steps: int) -> int:
    frames = 0 if uses_simulator(run) else section_of(run, "finetune").ticks
    return frames + curve_episodes(run, "finetune") * episode_steps
