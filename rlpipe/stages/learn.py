"""One training stage from its first step or its last checkpoint to its files. Imports torch."""

import contextlib
import importlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset, write_dataset
from rlpipe.errors import DivergenceError, EnvError, StoppedError
from rlpipe.policy.agent import Agent, load_agent, save_agent
from rlpipe.policy.header import POLICY_FILE, Header
from rlpipe.seeds import derive_seed
from rlpipe.stages.base import BEST_POLICY_FILE, Run
from rlpipe.store.store import Workspace
from rlpipe.training.collector import Collector
from rlpipe.training.job import Job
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
    plan = make_plan(
        settings.runtime,
        header.network,
        rows=section.critic_rows,
        updates=section.updates,
        recorded=recorded,
    )
    with plan.applied(derive_seed(settings.seed, section.stage, "torch")):
        agent = Agent(header)
        if start:
            agent.load_state_dict(load_agent(start).state_dict())
        job = Job(
            settings=section,
            agent=agent.to(plan.device),
            pretrained=start is not None,
            dataset=dataset,
            env=settings.env,
            plan=plan,
            seed=settings.seed,
            holdout=settings.holdout,
        )
        yield importlib.import_module(f"rlpipe.algorithms.{section.algorithm}").make_trainer(job)


def learn(
    run: Run,
    section: Section,
    dataset: Dataset,
    header: Header,
    start: Path | None,
    workspace: Workspace,
) -> dict[str, Any]:
    """Train, fill `workspace.out`, and return the artifact's summary."""
    saved = Resumable.latest(workspace.checkpoints)
    recorded = saved.plan if saved else None
    with trainer_for(run.settings, section, dataset, header, start, recorded) as trainer:
        if saved:
            saved.restore(trainer)
        seconds = run.settings.runtime.checkpoint_seconds
        checkpointer = Checkpointer(trainer, workspace.checkpoints, seconds)
        trainer.register_op("post_steps", checkpointer)
        trainer.register_op("post_steps", lambda: _report(run, section.stage, trainer))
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
    breached = floor and floor.breached
    weights = floor.starting_weights if breached else trainer.loss_module.weights()
    save_agent(out / POLICY_FILE, header, weights)
    if curve:
        save_agent(out / BEST_POLICY_FILE, header, curve.best_weights)
    trainer.metrics.write_csv(out / "metrics.csv")
    if isinstance(trainer.collector, Collector):
        write_dataset(out / "frames", header.spaces, trainer.collector.replay.by_episode())
    return {
        "updates": trainer.optimization_stepper.updates,
        "curve": curve.points if curve else [],
        "warnings": trainer.warnings,
        "runtime": trainer.optimization_stepper.plan.model_dump(),
    }
