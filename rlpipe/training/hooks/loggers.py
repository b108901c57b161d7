"""Sending a stage's points to TensorBoard, MLflow and Weights & Biases as they come."""

import contextlib
import importlib.util
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlpipe.config.base import is_url
from rlpipe.config.pipeline import (
    LoggerSettings,
    MLflowSettings,
    TensorBoardSettings,
    WandbSettings,
)
from rlpipe.errors import InputError, install_hint
from rlpipe.store.disk import write_whole
from rlpipe.store.secrets import redact
from rlpipe.training.trainer import Trainer

logger = logging.getLogger(__name__)

Points = list[tuple[int, str, float]]
Writer = Iterator[Callable[[Points], None]]


@dataclass(frozen=True)
class TrackedRun:
    pipeline: str
    run: str
    """The same for a resumed stage, and different for any other."""
    first_step: int
    resumed: bool


def _folder(settings: TensorBoardSettings | MLflowSettings | WandbSettings) -> Path:
    if is_url(location := settings.resolve(settings.folder)):
        raise ValueError("`folder` must be on this machine")
    Path(location).mkdir(parents=True, exist_ok=True)
    return Path(location)


@contextlib.contextmanager
def _tensorboard(settings: TensorBoardSettings, label: TrackedRun) -> Writer:
    from torch.utils.tensorboard import SummaryWriter

    folder = _folder(settings) / label.pipeline / label.run
    # Points after the checkpoint that a stage resumes from are about to be written again.
    writer: Any = SummaryWriter(str(folder), purge_step=label.first_step + 1, flush_secs=10)

    def write(points: Points) -> None:
        for step, name, value in points:
            writer.add_scalar(name, value, step)

    with contextlib.closing(writer):
        yield write


@contextlib.contextmanager
def _mlflow(settings: MLflowSettings, label: TrackedRun) -> Writer:
    mlflow: Any = importlib.import_module("mlflow")

    folder = None if settings.uri else _folder(settings)
    client = mlflow.MlflowClient(settings.uri or f"sqlite:///{folder}/mlflow.db")
    name = settings.experiment or label.pipeline
    if known := client.get_experiment_by_name(name):
        experiment = known.experiment_id
    else:
        experiment = client.create_experiment(name, folder and (folder / "artifacts").as_uri())
    earlier = client.search_runs([experiment], f"attributes.run_name = '{label.run}'")
    run = (earlier[0] if earlier else client.create_run(experiment, run_name=label.run)).info.run_id
    client.update_run(run, "RUNNING")

    def write(points: Points) -> None:
        now, metric = int(1000 * time.time()), mlflow.entities.Metric
        client.log_batch(run, [metric(name, value, now, step) for step, name, value in points])

    status = "FAILED"
    try:
        yield write
        status = "FINISHED"
    finally:
        client.set_terminated(run, status)


@contextlib.contextmanager
def _wandb(settings: WandbSettings, label: TrackedRun) -> Writer:
    wandb: Any = importlib.import_module("wandb")

    folder = _folder(settings)
    start = partial(
        wandb.init,
        project=settings.project or label.pipeline,
        group=label.pipeline,
        name=label.run,
        resume="allow" if settings.mode == "online" else None,
        reinit="create_new",
        mode=settings.mode,
        dir=str(folder),
        # The metrics alone: nothing about the machine, the code or the console.
        settings=wandb.Settings(
            silent=True,
            console="off",
            disable_git=True,
            disable_code=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        ),
    )
    # W&B never accepts a deleted run's id again, so only a resumed stage repeats one.
    note, run = folder / "wandb" / "ids" / label.run, None
    if label.resumed:
        try:
            run = start(id=note.read_text() if note.is_file() else label.run)
        except wandb.errors.CommError:
            logger.warning("W&B cannot continue the stage's run, so a new one begins.")
    if run is None:
        run = start(id=f"{label.run}-{uuid.uuid4().hex[:8]}")
        write_whole(note, run.id.encode())
    run.define_metric("*", step_metric="step")  # its own step could not go back on a resume

    def write(points: Points) -> None:
        for step in dict.fromkeys(step for step, _, _ in points):
            run.log({"step": step} | {name: value for at, name, value in points if at == step})

    status = 1
    try:
        yield write
        status = 0
    finally:
        run.finish(exit_code=status)


_BACKENDS: dict[str, Any] = {"tensorboard": _tensorboard, "mlflow": _mlflow, "wandb": _wandb}


class _Tracker:
    def __init__(self, trainer: Trainer, settings: LoggerSettings, pipeline: str, run: str) -> None:
        self._trainer, self._settings, self._names = trainer, settings, (pipeline, run)
        self._offset = trainer.loss_module.steps_before
        self._writers: dict[str, Callable[[Points], None]] = {}
        self._sent: dict[str, int] = {}

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._sent = {name: len(points) for name, points in self._series().items()}
        done = self._trainer.collected_frames
        label = TrackedRun(*self._names, self._offset + done, resumed=done > 0)
        with contextlib.ExitStack() as stack:
            for name, settings in self._settings:
                if settings is not None:
                    self._open(stack, name, _BACKENDS[name](settings, label))
            try:
                yield
            finally:
                self.send()

    def _open(self, stack: contextlib.ExitStack, name: str, backend: Any) -> None:
        if importlib.util.find_spec(name) is None:
            raise InputError(f"loggers.{name} needs its library. {install_hint(name)}")
        try:
            self._writers[name] = backend.__enter__()
        except Exception as error:
            raise InputError(f"loggers.{name} cannot start: {redact(str(error))}") from error

        def close(*failure: Any) -> None:
            with self._surviving(name):
                backend.__exit__(*failure)

        stack.push(close)

    @contextlib.contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        """A tracking server that goes away must not cost the training."""
        try:
            yield
        except Exception as error:
            logger.warning("loggers.%s failed, and gets no more: %s", name, redact(str(error)))
            self._writers.pop(name, None)

    def _series(self) -> dict[str, list[tuple[int, float]]]:
        curve = self._trainer.module("curve")
        return {**self._trainer.metrics.points, "return": curve.points if curve else []}

    def send(self) -> None:
        fresh: Points = []
        for name, points in self._series().items():
            if unsent := points[self._sent.get(name, 0) :]:
                fresh += [(self._offset + step, name, value) for step, value in unsent]
                self._sent[name] = len(points)
        for name, write in list(self._writers.items()) if fresh else []:
            with self._surviving(name):
                write(sorted(fresh))


def add_loggers(trainer: Trainer, settings: LoggerSettings, pipeline: str, run: str) -> None:
    """Steps go on from those behind the starting checkpoint, so that stages share one axis."""
    if any(backend is not None for _, backend in settings):
        tracker = _Tracker(trainer, settings, pipeline, run)
        trainer.register_op("around_train", tracker.opened)
        trainer.register_op("post_steps", tracker.send)
