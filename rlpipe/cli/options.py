"""The arguments that commands share."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

from cyclopts import Parameter

from rlpipe.cli import terminal

if TYPE_CHECKING:
    from rlpipe.config.pipeline import PipelineSettings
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


@Parameter(name="*")
@dataclass(frozen=True)
class Target:
    pipeline: Pipeline
    _: KW_ONLY
    overrides: Overrides = ()
    json: Json = False

    def settings(self) -> "PipelineSettings":
        from rlpipe.config.load import load_pipeline

        return load_pipeline(self.pipeline, self.overrides)

    def adding(self, overrides: Sequence[str]) -> Self:
        return replace(self, overrides=[*self.overrides, *overrides])

    def open(self) -> "Run":
        """The checked settings and their store, with progress on the terminal."""
        settings = self.settings()  # First, so that a wrong file is refused quickly.

        from rlpipe.pipeline import run_of

        run = run_of(settings, terminal.progress)
        if settings.runtime.torchrun_rank is not None:
            from rlpipe.operations.learner import join_torchrun

            join_torchrun(run)
        return run
