"""In place of pretraining: a copy of the user's own policy, which `finetune.from` names."""

import math
from statistics import fmean, stdev
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.data.dataset import Dataset
from rlpipe.plant.description import env_settings
from rlpipe.policy.header import POLICY_FILE
from rlpipe.stages import fit
from rlpipe.stages.base import Run
from rlpipe.stages.training import section_of
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Workspace
from rlpipe.validation.own_controller import controller_of
from rlpipe.validation.own_policy import OwnPolicy

REVISION = 1
_COMPARED_EPISODES = 10
_RECORDINGS = 4


def settings(run: Run, own: OwnPolicy) -> dict[str, Any]:
    pipeline = run.settings
    assert isinstance(pipeline, ControlPipeline)
    return {
        "seed": pipeline.seed,
        "imitates": own.identity,
        "pretrain": {"algorithm": "imitation", **pipeline.imitation.as_json()},
        **run.kind.training_identity(section_of(run, "finetune"), fresh=True),
    }


def recipe(run: Run, dataset: Artifact, own: OwnPolicy) -> Recipe:
    inputs, parents = {"dataset": dataset.content}, {"dataset": dataset.reference}
    if run.settings.env is None:
        inputs["simulator"] = fit.recipe(run, dataset).identity
    return Recipe("pretrain", settings(run, own), inputs, parents, REVISION)


def episodes(run: Run) -> int:
    """The most that it runs in the environment."""
    pipeline = run.settings
    assert isinstance(pipeline, ControlPipeline)
    if pipeline.env is None or pipeline.real_system:
        return pipeline.imitation.episodes if pipeline.env else 0
    return _RECORDINGS * pipeline.imitation.episodes + 2 * _COMPARED_EPISODES


def imitate(run: Run, dataset: Artifact, own: OwnPolicy, workspace: Workspace) -> dict[str, Any]:
    """Write the checkpoint, and return the artifact's summary."""
    import torch

    from rlpipe.envs.rollout import run_episodes
    from rlpipe.policy.agent import save_agent
    from rlpipe.seeds import derive_seed, training_reset_seed
    from rlpipe.training.compute.plan import threads
    from rlpipe.training.imitation import Imitation

    pipeline = run.settings
    assert isinstance(pipeline, ControlPipeline)
    log = Dataset(dataset.path)
    env = pipeline.env or env_settings(fit.fit(run, dataset).artifact.path, dataset.path)
    env = env.model_copy(update={"eval_copies": 1})  # A function may keep state in its module.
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
