"""The arguments that commands share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from rlpipe.cli import terminal

if TYPE_CHECKING:
    from rlpipe.stages.base import Run

Pipeline = Annotated[str, Parameter(help="The pipeline file: a path, its folder or a URL.")]
Overrides = Annotated[
    Sequence[str],
    Parameter(
        name="--set",
        help="Replace a setting, as in --set pretrain.steps=5000. The value is YAML. Repeatable.",
        json_list=False,
    ),
]
Json = Annotated[bool, Parameter(help="Print one JSON object instead of text.")]
Force = Annotated[bool, Parameter(help="Work again, even where the store has the result.")]
RequirePromotion = Annotated[
    bool, Parameter(help="Exit with status 3 unless a policy is promoted.")
]

NOT_PROMOTED = 3


def open_run(pipeline: str, overrides: Sequence[str]) -> "Run":
    """The checked settings and their store, with progress on the terminal."""
    from rlpipe.config.load import load_pipeline

    settings = load_pipeline(pipeline, overrides)  # First, so that a wrong file is refused quickly.

    from rlpipe.pipeline import run_of

    run = run_of(settings, terminal.progress)
    if settings.runtime.torchrun_rank is not None:
        from rlpipe.operations.learner import join_torchrun

        join_torchrun(run)
    return run
