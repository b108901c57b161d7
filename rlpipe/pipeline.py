"""The order of the stages."""

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.progress import Progress, silent
from rlpipe.stages.base import Run
from rlpipe.store.store import open_store


def run_of(settings: PipelineSettings, progress: Progress = silent) -> Run:
    return Run(settings, open_store(settings.resolve(settings.store)), progress)
