"""The commands that run one stage alone."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rlpipe.cli.options import (
    NOT_PROMOTED,
    Force,
    Json,
    Overrides,
    Pipeline,
    RequirePromotion,
    open_run,
)
from rlpipe.cli.reply import Reply, reply

if TYPE_CHECKING:
    from rlpipe.pipeline import Step
    from rlpipe.stages.base import Run

Source = Annotated[str | None, Parameter(name="--from")]


def ingest(
    pipeline: Pipeline,
    *,
    source: Annotated[Source, Parameter(help="A log, in place of data.path.")] = None,
    overrides: Overrides = (),
    force: Force = False,
    json: Json = False,
) -> Reply:
    with _stage("ingest", pipeline, [*overrides, *_log_override(source)], force) as (run, step):
        from rlpipe.cli import summary
        from rlpipe.operations.single import ingest_alone

        result = ingest_alone(run, step)
    return reply(json, result, *summary.of_ingest(result))


def fit(
    pipeline: Pipeline,
    *,
    source: Annotated[Source, Parameter(help="A dataset that ingest wrote, or a log.")] = None,
    overrides: Overrides = (),
    force: Force = False,
    json: Json = False,
) -> Reply:
    with _stage("fit", pipeline, [*overrides, *_log_override(source)], force) as (run, step):
        from rlpipe.cli import summary
        from rlpipe.operations.single import train_alone

        result = train_alone(run, step, "fit", _from_here(source))
    return reply(json, result, *summary.of_fit(result))


def pretrain(
    pipeline: Pipeline,
    *,
    source: Annotated[Source, Parameter(help="A dataset that ingest wrote, or a log.")] = None,
    overrides: Overrides = (),
    force: Force = False,
    json: Json = False,
) -> Reply:
    with _stage("pretrain", pipeline, [*overrides, *_log_override(source)], force) as (run, step):
        from rlpipe.cli import summary
        from rlpipe.operations.single import train_alone

        result = train_alone(run, step, "pretrain", _from_here(source))
    return reply(json, result, *summary.of_training(result))


def finetune(
    pipeline: Pipeline,
    *,
    source: Annotated[Source, Parameter(help="A policy from any store, or champion.")] = None,
    overrides: Overrides = (),
    force: Force = False,
    json: Json = False,
) -> Reply:
    start = source if source == "champion" else _from_here(source)
    given = [f"finetune.from={dumps(start, ensure_ascii=False)}"] if start else []
    with _stage("finetune", pipeline, [*overrides, *given], force) as (run, step):
        from rlpipe.cli import summary
        from rlpipe.operations.single import train_alone

        result = train_alone(run, step, "finetune")
    return reply(json, result, *summary.of_training(result))


def validate(
    pipeline: Pipeline,
    *,
    source: Annotated[Source, Parameter(help="A policy from any store.")] = None,
    overrides: Overrides = (),
    force: Force = False,
    json: Json = False,
) -> Reply:
    with _stage("validate", pipeline, overrides, force) as (run, step):
        from rlpipe.cli import summary
        from rlpipe.operations.single import validate_alone

        result = validate_alone(run, step, _from_here(source))
    return reply(json, result, *summary.of_validation(result))


def promote(
    pipeline: Pipeline,
    *,
    source: Annotated[Source, Parameter(help="A validation, or a policy to validate.")] = None,
    approve: Annotated[
        bool,
        Parameter(help="Accept an estimate from the log that passed the gate.", show_default=False),
    ] = False,
    overrides: Overrides = (),
    require_promotion: RequirePromotion = False,
    json: Json = False,
) -> Reply:
    with _stage("promote", pipeline, overrides) as (run, step):
        from rlpipe.cli import summary
        from rlpipe.operations.single import promote_alone

        result = promote_alone(run, step, _from_here(source), approve)
    status = NOT_PROMOTED if require_promotion and not result.promoted else 0
    return reply(json, result, *summary.of_promotion(result), status=status)


@contextmanager
def _stage(
    name: str, pipeline: str, overrides: Sequence[str], force: bool = False
) -> Iterator["tuple[Run, Step]"]:
    run = open_run(pipeline, overrides)

    from rlpipe.operations.force import forced
    from rlpipe.operations.steps import recording

    with recording(run, name) as step:
        yield forced(run, name) if force else run, step


def _from_here(source: str | None) -> str | None:
    """A path on the command line starts at the working folder, not at the pipeline file's."""
    if source is None or "://" in source:
        return source
    return str(Path(source).expanduser().absolute())


def _log_override(log: str | None) -> list[str]:
    if log is None:
        return []
    is_minari_id = re.fullmatch(r"[\w/-]+-v\d+", log) and not Path(log).exists()
    return [f"data.path={dumps(log if is_minari_id else _from_here(log), ensure_ascii=False)}"]
