"""From a section of the pipeline file to its trainer: networks, loss, batches and hooks."""

import importlib
from typing import Any

from rlpipe.config.algorithms import PretrainIQL
from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.hooks import CustomHookSettings
from rlpipe.config.simulator import FinetuneBPTT, Start
from rlpipe.config.stage import OfflineSettings, OnlineSettings, ReplaySettings, Section
from rlpipe.data.dataset import Dataset
from rlpipe.plant.controllers.clone import start_as_clone
from rlpipe.plant.description import env_settings
from rlpipe.plant.pid import on_tuned_loops
from rlpipe.policy.agent import Agent, load_agent
from rlpipe.seeds import derive_seed
from rlpipe.training import handoff
from rlpipe.training.choice import choose
from rlpipe.training.compute.plan import TorchContext, make_plan, use_kernels
from rlpipe.training.gradients import Gradients, gradients_for
from rlpipe.training.handoff import Inputs
from rlpipe.training.hooks.evaluation import Curve, CurveMeasure
from rlpipe.training.hooks.listed import hook_class, listed_hooks
from rlpipe.training.hooks.usual import CollapseCheck, Floor, Logbook
from rlpipe.training.job import AnyJob, Job
from rlpipe.training.loss import Loss, Objective
from rlpipe.training.metrics import Metrics
from rlpipe.training.optimizers import check_optimizers
from rlpipe.training.stepper import Stepper
from rlpipe.training.trainer import Hook, Trainer


def build_trainer(
    pipeline: EpisodicPipeline,
    section: OfflineSettings | OnlineSettings,
    agent_class: type[Agent],
    inputs: Inputs,
) -> Trainer:
    dataset, start, simulator = Dataset(inputs.dataset), inputs.start, inputs.simulator
    section, reason = choose(section, pipeline, dataset, start)
    described = agent_class.described_by
    if start:
        header = handoff.continued_header(pipeline, section.algorithm, dataset, start, described)
    else:
        header = handoff.fresh_header(pipeline, section.algorithm, dataset, described)
    replays = isinstance(section, ReplaySettings) and section.algorithm != "clone"
    runtime = make_plan(
        pipeline.runtime,
        header.network,
        rows=section.critic_rows,
        updates=section.updates_due(section.ticks),
        may_round=replays and len(header.network.hidden) > 1,
        recorded=inputs.runtime,
    )
    factory = pipeline.network_factory()
    # First, as it checks the header's sizes.
    earlier = load_agent(start, factory, agent_class) if start else None
    with runtime.applied(derive_seed(pipeline.seed, section.stage, "torch")) as context:
        agent = agent_class(handoff.taken_over(header, section, dataset), factory)
        if earlier:
            agent.load_state_dict(earlier.state_dict())
        elif len(dataset.table):
            start_as_clone(agent, dataset, pipeline.holdout)
        from_a_clone = not earlier or earlier.header.algorithm == "clone"
        if simulator and isinstance(section, FinetuneBPTT):
            agent = on_tuned_loops(agent, simulator, factory) if from_a_clone else agent
            section = section.settled(_start_of(agent) if from_a_clone else "other")
        job = Job(
            pipeline=pipeline,
            settings=section,
            agent=agent.to(runtime.device),
            handed_over=header,
            pretrained=start is not None,
            from_a_clone=from_a_clone,
            dataset=dataset if len(dataset.table) else None,
            env=pipeline.env or (env_settings(simulator, dataset.folder) if simulator else None),
            simulator=simulator,
            runtime=runtime,
        )
        loss: Loss = make_loss(job)
        use_kernels(loss.to(runtime.device), runtime)
        hooks = _usual_hooks(job, loss)
        trainer = assemble(loss, gradients_for(loss, runtime), section, context, hooks)
    trainer.choice = reason
    trainer.warnings += handoff.not_handed_over(earlier.header, section) if earlier else []
    return trainer


def _start_of(clone: Agent) -> Start:
    history = clone.header.history
    if history and history.feedback:
        return "pid" if history.loops else "other"
    return "plain clone" if history else "plain clone with no history"


def make_loss(job: Any) -> Any:
    """A plug-in's, or that of the module that has the algorithm's name."""
    section = job.settings
    if section.plugin:
        return section.plugin.loss(job)
    return importlib.import_module(section.module.format(algorithm=section.algorithm)).make_loss(
        job
    )


def assemble(
    loss: Objective,
    gradients: Gradients,
    section: Section,
    context: TorchContext,
    hooks: dict[str, Hook],
) -> Trainer:
    check_optimizers(section)
    metrics = Metrics()
    stepper = Stepper(loss, gradients, section, context.runtime, metrics)
    trainer = Trainer(loss, loss.source(metrics), stepper, section, context, metrics)
    for name, hook in (hooks | loss.hooks() | listed_hooks(section, loss)).items():
        hook.register(trainer, name)
    return trainer


def _usual_hooks(job: AnyJob, loss: Loss) -> dict[str, Hook]:
    section = job.settings
    hooks: dict[str, Hook] = {}
    if isinstance(section, OnlineSettings) and section.floor:
        hooks["floor"] = Floor(section.floor, job.handed_over, job.agent)
    seen = job.dataset and job.dataset.statistics
    hooks["logbook"] = Logbook(max(-seen.reward_min, seen.reward_max) if seen else 0.0)
    if job.env and section.eval_interval:  # last, since its environment may fail
        if job.dataset and not job.online:
            refined = isinstance(section, PretrainIQL) and section.deviation > 0
            hooks["collapse"] = CollapseCheck(job.dataset.episodes["return"], refined)
        measure = CurveMeasure(loss, section.eval_episodes, (job.pipeline.seed, "curve"))
        hooks["curve"] = Curve(section, measure)
    return hooks


def check_section(section: Section) -> None:
    """Raise now what building a later stage's trainer would raise."""
    for place, hook in enumerate(section.hooks):
        if isinstance(hook, CustomHookSettings):
            hook_class(hook, f"{section.stage}.hooks.{place}")
    check_optimizers(section)
