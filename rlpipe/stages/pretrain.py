"""Pretraining: a dataset in, a checkpoint out. Or in its place, a copy of the user's own policy."""

import math
from functools import partial
from statistics import fmean, stdev
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.plant.description import env_settings
from rlpipe.policy.header import POLICY_FILE
from rlpipe.seeds import derive_seed, training_reset_seed
from rlpipe.stages import fit
from rlpipe.stages.base import Run, TrainingResult
from rlpipe.stages.training import built, curve_episodes, section_of, settings_that_matter, train
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Workspace
from rlpipe.training.handoff import Inputs
from rlpipe.validation.own_controller import OwnPolicy, controller_of

REVISION = 2
_COMPARED_EPISODES = 10
_RECORDINGS = 4


def imitated(run: Run) -> OwnPolicy | None:
    """The user's own policy, if this stage copies that and does not learn from the log."""
    return OwnPolicy.to_start_from(run.settings)


def absent(run: Run) -> str | None:
    if run.settings.pretrain is None and not imitated(run):
        return "This pipeline has no pretraining: `pretrain` is null, in it or its recipe."
    return None


def settings(run: Run) -> dict[str, Any]:
    if not (own := imitated(run)):
        return settings_that_matter(run, "pretrain", fresh=True)
    assert isinstance(run.settings, ControlPipeline)
    return {
        "seed": run.settings.seed,
        "imitates": own.identity,
        "pretrain": {"algorithm": "imitation", **run.settings.imitation.as_json()},
        **run.kind.training_identity(section_of(run, "finetune"), fresh=True),
    }


def recipe(run: Run, dataset: Artifact) -> Recipe:
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    if imitated(run) and run.settings.env is None:
        inputs["simulator"] = fit.recipe(run, dataset).identity
    return Recipe("pretrain", settings(run), inputs, parents, REVISION)


def pretrain(run: Run, dataset: Artifact) -> TrainingResult:
    if own := imitated(run):
        return built(run, recipe(run, dataset), partial(_imitate, run, dataset, own))
    return train(run, recipe(run, dataset), Inputs(dataset.path))


def cost(run: Run, episode_steps: int) -> int:
    if not (imitated(run) and run.settings.env):
        return curve_episodes(run, "pretrain") * episode_steps
    assert isinstance(run.settings, ControlPipeline)
    episodes = run.settings.imitation.episodes
    if not run.settings.real_system:
        episodes = _RECORDINGS * episodes + 2 * _COMPARED_EPISODES
    return episodes * episode_steps


def _imitate(run: Run, dataset: Artifact, own: OwnPolicy, workspace: Workspace) -> dict[str, Any]:
    """Write the checkpoint, and return the artifact's summary."""
    import torch

    from rlpipe.envs.rollout import run_episodes
    from rlpipe.policy.agent import save_agent
    from rlpipe.training.compute.plan import threads
    from rlpipe.training.imitation import Imitation

    pipeline = run.settings
    assert isinstance(pipeline, ControlPipeline)
    log = Dataset(dataset.path)
    env = pipeline.env or env_settings(fit.fit(run, dataset).artifact.path, dataset.path)
    env = env.changed(eval_copies=1)  # A function may keep state in its module.
    teacher: Any = controller_of(own.controller(log.spaces), pipeline, log.spaces)
    imitation, curve, warnings = Imitation(pipeline, teacher, env, log, run.progress), [], []
    with threads(1), torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(pipeline.seed, "imitation"))
        agent, file = imitation.learn(), workspace.out / POLICY_FILE
        save_agent(file, agent.header, agent.state_dict())
        imitation.metrics.write_csv(workspace.out / "metrics.csv")
        if not env.real:
            seeds = [
                training_reset_seed("copy", pipeline.seed, n) for n in range(_COMPARED_EPISODES)
            ]
            theirs, ours = (
                [episode.total for episode in run_episodes(each, log.spaces, env, seeds)]
                for each in (teacher, controller_of(file, pipeline, log.spaces))
            )
            curve = [(imitation.updates, fmean(ours))]
            warnings = _shortfall(own.name, theirs, ours)
    if imitation.remembers and not agent.header.history:
        warnings.append(
            f"{own.name} does not always give the same action for the same observation. If it "
            "remembers earlier steps, set `history`. If it is random, make it deterministic."
        )
    return {
        "updates": imitation.updates,
        "curve": curve,
        "warnings": warnings,
        "runtime": {"device": "cpu", "threads": 1},
        "resumed_from": None,
    }


def _shortfall(name: str, theirs: list[float], ours: list[float]) -> list[str]:
    """A loss that is clear on the same seeds, and larger than the noise of the policy's mean."""
    losses, root = [a - b for a, b in zip(theirs, ours, strict=True)], math.sqrt(len(ours))
    if fmean(losses) <= max(2 * stdev(losses), stdev(theirs)) / root + 1e-3 * abs(fmean(theirs)):
        return []
    return [
        f"The copy of {name} returns {fmean(ours):.4g}, where that policy returns "
        f"{fmean(theirs):.4g}. Raise `imitation.steps`, or widen `network.hidden`."
    ]
