"""`init` and `run`."""

import shlex
from pathlib import Path
from typing import Annotated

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
    return reply(json, {"pipeline": str(file.absolute())}, f"Wrote {file}", following)


def run(
    pipeline: Pipeline,
    *,
    overrides: Overrides = (),
    dry_run: Annotated[
        bool,
        Parameter(
            help="Say which stages would run, and their simulator steps.", show_default=False
        ),
    ] = False,
    force: Force = False,
    require_promotion: RequirePromotion = False,
    json: Json = False,
) -> Reply:
    opened = open_run(pipeline, overrides)

    from rlpipe.cli import summary
    from rlpipe.operations.plan import plan
    from rlpipe.operations.run import forced, run_pipeline

    if dry_run:
        stages = plan(opened, force)
        counts = [stage.simulator_steps for stage in stages.values() if stage]
        total = None if None in counts else sum(filter(None, counts))
        return reply(json, {**stages, "simulator_steps": total}, *summary.of_plan(stages, total))
    result = run_pipeline(forced(opened) if force else opened)
    refused = require_promotion and not (result.promote and result.promote.promoted)
    return reply(json, result, *summary.of_run(result), status=NOT_PROMOTED if refused else 0)
