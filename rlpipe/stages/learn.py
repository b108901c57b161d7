"""One training stage from its first step or its last checkpoint to its files. Imports torch."""

import contextlib
import importlib
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlpipe.config.hooks import CustomHookSettings
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset, write_dataset
from rlpipe.envs.code import network_factory
from rlpipe.errors import DivergenceError, EnvError, StoppedError
from rlpipe.policy.agent import Agent, load_agent, save_agent
from rlpipe.policy.header import POLICY_FILE, Header
from rlpipe.seeds import derive_seed
from rlpipe.stages.base import BEST_POLICY_FILE, Run
from rlpipe.store.store import Workspace
from rlpipe.training.collector import Collector
from rlpipe.training.custom_hooks import hook_class
from rlpipe.training.handoff import not_handed_over, taken_over
from rlpipe.training.job import Job
from rlpipe.training.listed_hooks import Snapshots, add_listed_hooks
from rlpipe.training.loggers import add_loggers
from rlpipe.training.loss import Part
from rlpipe.training.optimizers import PartOptimizer
from rlpipe.training.plan import Plan, make_plan
from rlpipe.training.resume import Checkpointer, Resumable
from rlpipe.training.trainer import Trainer

Section = OfflineSettings | OnlineSettings


@contextlib.contextmanager
def trainer_for(
    settings: PipelineSettings,
    section: Section,
    dataset: Dataset,
    header: Header,
    start: Path | None = None,
    recorded: Plan | None = None,
) -> Iterator[Trainer]:
    """The section's trainer, to be used inside its threads and random stream."""
    runtime = settings.runtime
    if header.network.factory:  # our kernels compute our own layers only
        runtime = runtime.model_copy(update={"kernel": "blas", "precision": "float32"})
    plan = make_plan(
        runtime,
        header.network,
        rows=section.critic_rows,
        updates=section.updates,
        recorded=recorded,
    )
    factory = network_factory(settings.network)
    earlier = load_agent(start, factory) if start else None  # first: it checks the header's sizes
    with plan.applied(derive_seed(settings.seed, section.stage, "torch")):
        agent = Agent(taken_over(header, section, dataset), factory)
        if earlier:
            agent.load_state_dict(earlier.state_dict())
        job = Job(
            settings=section,
            agent=agent.to(plan.device),
            pretrained=start is not None,
            dataset=dataset if len(dataset.table) else None,
            env=settings.env,
            plan=plan,
            seed=settings.seed,
            holdout=settings.holdout,
        )
        algorithm = importlib.import_module(f"rlpipe.algorithms.{section.algorithm}")
        trainer: Trainer = algorithm.make_trainer(job)
        trainer.warnings += not_handed_over(earlier.header, section) if earlier else []
        add_listed_hooks(job, trainer)
        yield trainer


def free_trainer(
    settings: PipelineSettings,
    section: Section,
    dataset: Dataset,
    header: Header,
    start: Path | None,
) -> Trainer:
    """A trainer that enters its threads and random stream by itself, each time it trains."""
    with trainer_for(settings, section, dataset, header, start) as trainer:
        plan, stream = trainer.optimization_stepper.plan, torch.get_rng_state()

    @contextlib.contextmanager
    def applied() -> Iterator[None]:
        nonlocal stream
        with plan.applied(derive_seed(settings.seed, section.stage, "torch")):
            torch.set_rng_state(stream)
            yield
            stream = torch.get_rng_state()

    trainer.contexts.append(applied)
    label = f"{section.stage}-{uuid.uuid4().hex[:20]}"
    add_loggers(trainer, settings.loggers, settings.name, label)
    return trainer


def check_section(section: Section) -> None:
    """Raise now what building a later stage's trainer would raise."""
    for place, hook in enumerate(section.hooks):
        if isinstance(hook, CustomHookSettings):
            hook_class(hook, f"{section.stage}.hooks.{place}")
    for name, optimizer in section.optimizers:
        PartOptimizer(name, Part([nn.Parameter(torch.zeros(1, 1))]), optimizer, 1.0)


def learn(
    run: Run,
    section: Section,
    dataset: Dataset,
    header: Header,
    start: Path | None,
    workspace: Workspace,
    label: str,
) -> dict[str, Any]:
    """Train, fill `workspace.out`, and return the artifact's summary. Loggers go by `label`."""
    saved = Resumable.latest(workspace.checkpoints)
    recorded = saved.plan if saved else None
    with trainer_for(run.settings, section, dataset, header, start, recorded) as trainer:
        if saved:
            saved.restore(trainer)
        add_loggers(trainer, run.settings.loggers, run.settings.name, label)
        seconds = run.settings.runtime.checkpoint_seconds
        checkpointer = Checkpointer(trainer, workspace.checkpoints, seconds)
        trainer.register_op("post_steps_log", lambda _: checkpointer())
        trainer.register_op("post_steps_log", lambda _: _report(run, section.stage, trainer))
        _train(trainer, checkpointer, section.stage)
    return _publish(trainer, header, workspace.out) | {"resumed_from": saved and saved.step}


def _report(run: Run, stage: str, trainer: Trainer) -> None:
    curve = trainer.module("curve")
    note = f"return {curve.points[-1][1]:,.1f}" if curve and curve.points else ""
    run.progress(stage, trainer.collected_frames, trainer.total_frames, note)


def _train(trainer: Trainer, checkpointer: Checkpointer, stage: str) -> None:
    in_main_thread = threading.current_thread() is threading.main_thread()
    with trainer.stop_on_signal() if in_main_thread else contextlib.nullcontext() as signals:
        try:
            try:
                trainer.train()
            except (EnvError, DivergenceError):
                trainer.optimization_stepper.check()  # if the learner broke first, it is the cause
                checkpointer.save()
                raise
            checkpointer.save()
        except (EnvError, DivergenceError) as error:
            step = checkpointer.saved_step
            kept = f"The checkpoint at step {step:,} is kept" if step else "There is no checkpoint"
            raise type(error)(
                f"{stage} stopped at step {trainer.collected_frames:,}: {str(error).rstrip('.')}. "
                f"{kept}, and nothing was published."
            ) from error
    if signals and signals.requested:
        raise StoppedError(
            f"{stage} stopped on {signals.signal_name} at step {trainer.collected_frames:,}. "
            "Run the same command to go on from there."
        )


def _publish(trainer: Trainer, header: Header, out: Path) -> dict[str, Any]:
    floor, curve = trainer.module("floor"), trainer.module("curve")
    if floor and floor.breached:
        save_agent(out / POLICY_FILE, header, floor.starting_weights)
    else:
        trainer.save_policy(out / POLICY_FILE)
    if curve and curve.points:
        best_step, _ = max(curve.points, key=lambda point: point[1])
        save_agent(out / BEST_POLICY_FILE, trainer.header(best_step), curve.best_weights)
    for snapshots in trainer.modules_of(Snapshots):
        snapshots.write(out)
    trainer.metrics.write_csv(out / "metrics.csv")
    if isinstance(trainer.collector, Collector):
        write_dataset(out / "frames", header.spaces, trainer.collector.replay.by_episode())
    return {
        "updates": trainer.optimization_stepper.updates,
        "curve": curve.points if curve else [],
        "warnings": trainer.warnings,
        "runtime": trainer.optimization_stepper.plan.model_dump(),
    }
