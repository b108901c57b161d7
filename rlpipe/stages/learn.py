"""One training stage from its first step or its last checkpoint to its files. Imports torch."""

import contextlib
import threading
from pathlib import Path
from typing import Any

from rlpipe.config.stage import Section
from rlpipe.errors import DivergenceError, EnvError, StoppedError
from rlpipe.policy.header import POLICY_FILE
from rlpipe.stages.base import Run
from rlpipe.store.store import Workspace
from rlpipe.training.build import check_section
from rlpipe.training.hooks.loggers import add_loggers
from rlpipe.training.loss import Loss
from rlpipe.training.resume import Checkpointer, Resumable
from rlpipe.training.trainer import Trainer
from rlpipe.validation import health


def learn(
    run: Run,
    section: Section,
    dataset: Path,
    simulator: Path | None,
    start: Path | None,
    workspace: Workspace,
    label: str,
) -> dict[str, Any]:
    """Train, fill `workspace.out`, and return the artifact's summary. Loggers go by `label`."""
    if section.stage == "pretrain" and run.settings.finetunes and run.settings.finetune:
        check_section(run.settings.finetune)
    saved = Resumable.latest(workspace.checkpoints)
    trainer = run.kind.trainer(section, dataset, simulator, start, saved.plan if saved else None)
    if saved:
        saved.restore(trainer)
    add_loggers(trainer, run.settings.loggers, run.settings.name, label)
    seconds = run.settings.runtime.checkpoint_seconds
    checkpointer = Checkpointer(trainer, workspace.checkpoints, seconds)
    trainer.register_op("post_tick", checkpointer)
    trainer.register_op("post_tick", lambda: _report(run, section.stage, trainer))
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
    norms = [norm for _, norm in trainer.metrics.points.get(health.ACTOR_GRADIENT, [])]
    loss = trainer.loss_module
    if isinstance(loss, Loss) and not loss.agent.discrete and health.stalled(norms):
        trainer.warnings.append(f"Training broke: {health.NO_GRADIENT}. {health.REMEDY}")
    trainer.save_policy(out / POLICY_FILE)
    trainer.fire("publish", out)
    curve = trainer.module("curve")
    trainer.collector.write_frames(out / "frames")
    return {
        "updates": trainer.optimization_stepper.updates,
        "curve": curve.points if curve else [],
        "warnings": trainer.warnings,
        "runtime": trainer.optimization_stepper.runtime.model_dump(),
    }
