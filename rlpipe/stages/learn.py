"""One training stage from its first step or its last checkpoint to its files. Imports torch."""

import contextlib
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlpipe.config.hooks import CustomHookSettings
from rlpipe.config.stage import Section
from rlpipe.errors import DivergenceError, EnvError, StoppedError
from rlpipe.policy.header import POLICY_FILE
from rlpipe.seeds import derive_seed
from rlpipe.stages.base import BEST_POLICY_FILE, Run
from rlpipe.store.store import Workspace
from rlpipe.training.hooks.custom import hook_class
from rlpipe.training.hooks.listed import Snapshots
from rlpipe.training.hooks.loggers import add_loggers
from rlpipe.training.loss import ParameterGroup
from rlpipe.training.optimizers import GroupOptimizer
from rlpipe.training.resume import Checkpointer, Resumable
from rlpipe.training.trainer import Trainer


def free_trainer(run: Run, section: Section, dataset: Path, start: Path | None) -> Trainer:
    """A trainer that enters its threads and random stream by itself, each time it trains."""
    settings = run.settings
    with run.kind.trainer(section, dataset, start) as trainer:
        plan, stream = trainer.optimization_stepper.plan, torch.get_rng_state()
    trainer.optimization_stepper.expect_changes()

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


def _check_section(section: Section) -> None:
    """Raise now what building a later stage's trainer would raise."""
    for place, hook in enumerate(section.hooks):
        if isinstance(hook, CustomHookSettings):
            hook_class(hook, f"{section.stage}.hooks.{place}")
    for name, optimizer in section.optimizers:
        GroupOptimizer(name, ParameterGroup([nn.Parameter(torch.zeros(1, 1))]), optimizer, 1.0)


def learn(
    run: Run,
    section: Section,
    dataset: Path,
    start: Path | None,
    workspace: Workspace,
    label: str,
) -> dict[str, Any]:
    """Train, fill `workspace.out`, and return the artifact's summary. Loggers go by `label`."""
    if section.stage == "pretrain" and run.settings.env and run.settings.finetune:
        _check_section(run.settings.finetune)
    saved = Resumable.latest(workspace.checkpoints)
    recorded = saved.plan if saved else None
    with run.kind.trainer(section, dataset, start, recorded) as trainer:
        if saved:
            saved.restore(trainer)
        add_loggers(trainer, run.settings.loggers, run.settings.name, label)
        seconds = run.settings.runtime.checkpoint_seconds
        checkpointer = Checkpointer(trainer, workspace.checkpoints, seconds)
        trainer.register_op("post_steps_log", lambda _: checkpointer())
        trainer.register_op("post_steps_log", lambda _: _report(run, section.stage, trainer))
        _train(trainer, checkpointer, section.stage)
    return _publish(trainer, workspace.out) | {"resumed_from": saved and saved.step}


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


def _publish(trainer: Trainer, out: Path) -> dict[str, Any]:
    floor, curve = trainer.module("floor"), trainer.module("curve")
    if floor and floor.breached:
        floor.save_start(out / POLICY_FILE)
    else:
        trainer.save_policy(out / POLICY_FILE)
    if curve and curve.points:
        best_step, _ = max(curve.points, key=lambda point: point[1])
        trainer.loss_module.save(out / BEST_POLICY_FILE, curve.best_weights, best_step)
    for snapshots in trainer.modules_of(Snapshots):
        snapshots.write(out)
    trainer.metrics.write_csv(out / "metrics.csv")
    trainer.collector.write_frames(out / "frames")
    return {
        "updates": trainer.optimization_stepper.updates,
        "curve": curve.points if curve else [],
        "warnings": trainer.warnings,
        "runtime": trainer.optimization_stepper.plan.model_dump(),
    }
