"""Each stage as a Prefect task, for a flow of your own.

`pipeline` is what `rlpipe.run` takes, and `overrides` are as for `--set`. Call the tasks directly,
and not with `submit`: only the flow's own thread hears of a cancellation.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rlpipe
from rlpipe.config.base import is_url
from rlpipe.config.load import Pipeline, load_pipeline
from rlpipe.operations import single
from rlpipe.operations.steps import recording
from rlpipe.stages import promote as promotion
from rlpipe.stages.base import Run, TrainingResult
from rlpipe.stages.fit import FitResult
from rlpipe.stages.ingest import IngestResult
from rlpipe.stages.report import write_report
from rlpipe.stages.validate import ValidationResult

from .context import in_prefect, publisher_of
from .stage_task import publishing, stage_task

__all__ = [
    "FitResult",
    "IngestResult",
    "PromotionResult",
    "TrainingResult",
    "ValidationResult",
    "finetune",
    "fit",
    "ingest",
    "pretrain",
    "promote",
    "validate",
]

Policy = TrainingResult | str | os.PathLike[str]


class PromotionResult(promotion.PromotionResult):
    report: str


@stage_task
def ingest(pipeline: Pipeline, data: Any = None, *, overrides: Sequence[str] = ()) -> IngestResult:
    """`data` replaces `data.path`: a log's path or URL, a DataFrame, or a dict of arrays."""
    with tempfile.TemporaryDirectory(prefix="rlpipe-") as folder:
        if not (data is None or isinstance(data, str | os.PathLike)):
            data = rlpipe.save_log(Path(folder, "steps.parquet"), data)
        with _stage("ingest", pipeline, overrides, {"data.path": data}) as run:
            return single.ingest_alone(run)


@stage_task
def fit(pipeline: Pipeline, dataset: IngestResult, *, overrides: Sequence[str] = ()) -> FitResult:
    """Learn a simulator. Later stages find it in the store."""
    with _stage("fit", pipeline, overrides, {"data.path": dataset.path}) as run:
        return single.fit_alone(run, dataset.path)[1]


@stage_task
def pretrain(
    pipeline: Pipeline, dataset: IngestResult, *, overrides: Sequence[str] = ()
) -> TrainingResult:
    """Learn a policy from the dataset."""
    with _stage("pretrain", pipeline, overrides, {"data.path": dataset.path}) as run:
        return single.train_alone(run, "pretrain", dataset.path)


@stage_task
def finetune(
    pipeline: Pipeline,
    dataset: IngestResult,
    start: Policy | None = None,
    *,
    overrides: Sequence[str] = (),
) -> TrainingResult:
    """`start` replaces `finetune.from`. With neither, it is the store's pretrained policy."""
    given = {"data.path": dataset.path, "finetune.from": start}
    with _stage("finetune", pipeline, overrides, given) as run:
        return single.train_alone(run, "finetune", dataset.path)


@stage_task
def validate(
    pipeline: Pipeline, dataset: IngestResult, *policies: Policy, overrides: Sequence[str] = ()
) -> ValidationResult:
    """Score a pretrained policy, a fine-tuned one or both. Without any, those in the store.

    Beside the results of training, a plant's retuned PID is a candidate too, as in a whole run.
    """
    trained = any(isinstance(policy, TrainingResult) for policy in policies)
    with _stage("validate", pipeline, overrides, {"data.path": dataset.path}) as run:
        return single.validate_alone(run, [*map(_named, policies)], dataset.artifact, trained)


@stage_task
def promote(
    pipeline: Pipeline, validation: ValidationResult, *, overrides: Sequence[str] = ()
) -> PromotionResult:
    """Send the validation's candidate to the gate, and write the report."""
    given = {"data.path": validation.dataset.path}
    with _stage("promote", pipeline, overrides, given) as run:
        verdict = run.step("promote", promotion.promote, validation)
        report = str(write_report(run, verdict))
        publisher_of(run).report(verdict, report)
        return PromotionResult(**dict(verdict), report=report)


@contextmanager
def _stage(
    name: str, pipeline: Pipeline, overrides: Sequence[str], given: Mapping[str, Policy | None]
) -> Iterator[Run]:
    own = [f"{key}={json.dumps(_named(it), ensure_ascii=False)}" for key, it in given.items() if it]
    settings = load_pipeline(
        pipeline, overrides if isinstance(overrides, str) else [*overrides, *own]
    )
    with in_prefect(settings) as run, recording(publishing(run), name) as run:
        yield run


def _named(source: Policy) -> str:
    """A path starts at the working folder. What is no path, as `champion`, stays as it is."""
    if isinstance(source, TrainingResult):
        return source.policy
    is_path = not is_url(text := os.fspath(source)) and Path(text).expanduser().exists()
    return str(Path(text).expanduser().absolute()) if is_path else text
