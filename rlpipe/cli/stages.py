"""`init`, `run`, and the commands that run one stage alone."""

import re
import shlex
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rlpipe.cli.options import NOT_PROMOTED, Force, Json, RequirePromotion, Target
from rlpipe.cli.reply import Reply
from rlpipe.text import count

Source = Annotated[str | None, Parameter(name="--from")]


def init(
    directory: Annotated[Path, Parameter(help="Where to write pipeline.yaml.")],
    *,
    data: Annotated[str | None, Parameter(help="A file, folder, glob, URL or Minari id.")] = None,
    env: Annotated[str | None, Parameter(help="A Gymnasium id.")] = None,
    json: Json = False,
) -> Reply:
    from rlpipe.operations.starter import write_starter

    file = write_starter(directory, data, env)
    following = f"Next: rlpipe run {shlex.quote(str(file))}"
    return Reply({"pipeline": str(file.absolute())}, f"Wrote {file}", following)


def run(
    target: Target,
    *,
    until: Annotated[str, Parameter(help="The stage to stop after.")] = "promote",
    dry_run: Annotated[
        bool, Parameter(help="Say which stages would run, and their simulator steps.")
    ] = False,
    force: Force = False,
    require_promotion: RequirePromotion = False,
) -> Reply:
    opened = target.open()

    from rlpipe.cli import summary
    from rlpipe.operations.run import forced, plan, run_pipeline

    if dry_run:
        stages = plan(opened, force, until)
        counts = [stage.simulator_steps for stage in stages.values() if stage]
        total = None if None in counts else sum(filter(None, counts))
        return Reply({**stages, "simulator_steps": total}, *summary.of_plan(stages, total))
    result = run_pipeline(forced(opened) if force else opened, until=until)
    refused = require_promotion and not (result.promote and result.promote.promoted)
    return Reply(result, *summary.of_run(result), status=NOT_PROMOTED if refused else 0)


def _command(name: str, summary_of: str, source_is: str) -> Callable[..., Reply]:
    def command(
        target: Target,
        *,
        source: Annotated[Source, Parameter(help=source_is)] = None,
        force: Force = False,
    ) -> Reply:
        run = target.adding(_as_overrides(name, source)).open()

        from rlpipe.cli import summary
        from rlpipe.operations.run import forced
        from rlpipe.operations.single import alone
        from rlpipe.operations.steps import recording

        with recording(run, name) as run:
            result = alone(forced(run, name) if force else run, name, _from_here(source))
        return Reply(result, *getattr(summary, summary_of)(result))

    return command


_POLICY = "A checkpoint from any store, module:function, an ONNX file"
ingest = _command("ingest", "of_ingest", "A log, in place of data.path.")
fit = _command("fit", "of_fit", "A dataset that ingest wrote, or a log.")
pretrain = _command("pretrain", "of_training", "A dataset that ingest wrote, or a log.")
finetune = _command("finetune", "of_training", f"{_POLICY}, or champion.")
validate = _command("validate", "of_validation", f"{_POLICY}.")


def predict(
    target: Target,
    plan: Annotated[Path, Parameter(help="A table like the log, with its later readings empty.")],
    *,
    out: Annotated[Path, Parameter(help="A new .csv, .parquet or .jsonl file.")],
) -> Reply:
    run = target.open()

    from rlpipe.operations import predict as operation
    from rlpipe.operations.steps import recording

    with recording(run, "predict") as run:
        result = operation.predict(run, plan, out)
    return Reply(result, f"Predicted {count(result.rows, 'row')}: {result.path}")


def promote(
    target: Target,
    *,
    source: Annotated[Source, Parameter(help="A validation, or a policy to validate.")] = None,
    approve: Annotated[bool, Parameter(help="Accept a candidate that waits for approval.")] = False,
    candidate: Annotated[str | None, Parameter(help="Its ID, as the report gives it.")] = None,
    require_promotion: RequirePromotion = False,
) -> Reply:
    run = target.open()

    from rlpipe.cli import summary
    from rlpipe.operations.single import promote_alone
    from rlpipe.operations.steps import recording

    with recording(run, "promote") as run:
        result = promote_alone(run, _from_here(source), approve, candidate)
    status = NOT_PROMOTED if require_promotion and not result.promoted else 0
    return Reply(result, *summary.of_promotion(result), status=status)


def _from_here(source: str | None) -> str | None:
    """A path on the command line starts at the working folder, not at the pipeline file's."""
    from rlpipe.validation.own_controller import names_code

    if source is None or "://" in source or names_code(source):
        return source
    return str(Path(source).expanduser().absolute())


def _as_overrides(stage: str, source: str | None) -> list[str]:
    """`--from`, where it stands for a setting."""
    if source is None or stage == "validate":
        return []
    if stage == "finetune":
        key, is_a_name = "finetune.from", source == "champion"
    else:
        is_minari_id = re.fullmatch(r"[\w/-]+-v\d+", source)
        key, is_a_name = "data.path", bool(is_minari_id) and not Path(source).exists()
    return [f"{key}={dumps(source if is_a_name else _from_here(source), ensure_ascii=False)}"]
