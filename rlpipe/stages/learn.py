"""One training stage from its first step or its last checkpoint to its files. Imports torch."""

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import Any

from rlpipe.config.stage import Section
from rlpipe.errors import DivergenceError, EnvError, InputError, StoppedError
from rlpipe.policy.header import POLICY_FILE
from rlpipe.stages.base import Run
from rlpipe.store.artifact import Recipe, library_versions
from rlpipe.store.checkpoints import Checkpoints, Saved
from rlpipe.store.documents import digest_of
from rlpipe.store.store import Workspace
from rlpipe.training.build import check_section
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.handoff import Inputs
from rlpipe.training.hooks.loggers import add_loggers
from rlpipe.training.learners.group import LearnerError, led
from rlpipe.training.loss import Loss
from rlpipe.training.state import pack, unpack
from rlpipe.training.trainer import Trainer
from rlpipe.validation.gate import health

logger = logging.getLogger(__name__)


def _conditions(trainer: Trainer, learners: int) -> dict[str, Any]:
    """What decides a result's last bits."""
    return library_versions() | trainer.context.runtime.model_dump() | {"learners": learners}


def _resume(trainer: Trainer, saved: Saved, state: dict[str, Any], learners: int) -> None:
    for chunk in saved.frames:
        trainer.collector.take_back(chunk)
    trainer.load_state_dict(state["trainer"])
    logger.info("Resuming from step %s.", f"{saved.step:,}")
    then, now = state["conditions"], _conditions(trainer, learners)
    if changed := [key for key in now if then.get(key) != now[key]]:
        changes = ", ".join(f"{key} {then.get(key)} is now {now[key]}" for key in changed)
        logger.warning("The result may differ in its bits from an unbroken run's: %s.", changes)


class Checkpointer:
    """Call it at `post_tick`, so that it saves whole ticks."""

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, seconds: float) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._seconds = seconds
        self._saved_at = time.monotonic()
        self.saved_step = trainer.collected_frames

    def __call__(self) -> None:
        if time.monotonic() - self._saved_at >= self._seconds:
            self.save()

    def save(self) -> None:
        trainer = self._trainer
        if trainer.collected_frames == self.saved_step:
            return
        trainer.optimization_stepper.check()
        conditions = _conditions(trainer, trainer.optimization_stepper.learners)
        state = {"conditions": conditions, "trainer": trainer.state_dict()}
        frames = trainer.collector.frames_since(self.saved_step)
        self._checkpoints.save(trainer.collected_frames, pack(state), frames)
        self._saved_at, self.saved_step = time.monotonic(), trainer.collected_frames


def learn(
    run: Run, section: Section, inputs: Inputs, workspace: Workspace, recipe: Recipe
) -> dict[str, Any]:
    """Train, fill `workspace.out`, and return the artifact's summary."""
    if section.stage == "pretrain" and run.settings.finetunes and run.settings.finetune:
        check_section(run.settings.finetune)
    saved = workspace.checkpoints.latest()
    state = unpack(saved.state) if saved else {}
    plan = ResolvedRuntime.model_validate(state["conditions"]) if saved else None
    trainer = run.kind.trainer(section, inputs._replace(runtime=plan))
    learners = _learners(run, section, trainer)
    if saved:
        _resume(trainer, saved, state, learners)
    if learners > 1:
        order = {
            "stage": section.stage,
            "settings": digest_of(recipe.settings),
            "parents": recipe.parents,
            "start": recipe.inputs.get("start"),
            "on_gpu": trainer.context.runtime.device != "cpu",
        }
        trainer.register_op("around_train", lambda: led(trainer, run.settings, order))
    label = f"{section.stage}-{recipe.identity}"
    add_loggers(trainer, run.settings.loggers, run.settings.name, label)
    if (seconds := run.settings.runtime.checkpoint_seconds) is None:
        # A power cut costs the frames since the last checkpoint.
        seconds = 5 if section.stage == "finetune" and run.settings.real_system else 60
    checkpointer = Checkpointer(trainer, workspace.checkpoints, seconds)
    trainer.register_op("post_tick", checkpointer)
    trainer.register_op("post_tick", lambda: _report(run, section.stage, trainer))
    _train(trainer, checkpointer, section.stage)
    return _publish(trainer, workspace.out) | {"resumed_from": saved and saved.step}


def _learners(run: Run, section: Section, trainer: Trainer) -> int:
    wanted = run.settings.runtime.learners
    if wanted > 1 and not trainer.loss_module.can_be_shared:
        logger.info("%s trains with one learner.", section.algorithm)
        return 1
    if wanted > section.batch_size:
        raise InputError(f"runtime.learners is more than {section.stage}.batch_size.")
    return wanted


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
        except (EnvError, DivergenceError, LearnerError) as error:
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
        "choice": trainer.choice,
        "overrides": trainer.collector.overrides,
        "warnings": trainer.warnings,
        "runtime": trainer.optimization_stepper.runtime.model_dump(),
    }
