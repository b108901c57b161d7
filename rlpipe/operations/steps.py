"""Ways of carrying out a stage: recorded in the store, and tried again after a passing fault."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import EnvError, LogChangedError, StoreError
from rlpipe.stages.base import Result, Run, StageResult
from rlpipe.store.documents import DamagedError, NewerFormatError
from rlpipe.store.runs import record_run

logger = logging.getLogger(__name__)

_LONGEST_WAIT = 3600


@contextmanager
def recording(run: Run, command: str) -> Iterator[Run]:
    """The same run, whose steps in the block are entered in the store's history."""
    with record_run(run.store, run.settings, command) as record:

        def recorded(name: str, work: Callable[..., Result], *inputs: Any) -> Result:
            result = run.runner(name, work, *inputs)
            if isinstance(result, StageResult):
                record.stage(name, result)
            return result

        yield replace(run, runner=recorded)


def may_pass(error: BaseException, settings: PipelineSettings) -> bool:
    """Whether trying again could help. A real system that failed is left for a person."""
    if isinstance(error, EnvError):
        return not settings.real_system
    if isinstance(error, DamagedError | NewerFormatError):
        return False
    return isinstance(error, StoreError | LogChangedError | ConnectionError | TimeoutError)


def waits(settings: PipelineSettings) -> list[float]:
    """The seconds before each retry."""
    first, retries = settings.retrain.retry_seconds, settings.retrain.retries
    return [min(first * 2**retry, _LONGEST_WAIT) for retry in range(retries)]


def retrying(run: Run) -> Run:
    def step(name: str, work: Callable[..., Result], *inputs: Any) -> Result:
        for wait in waits(run.settings):
            try:
                return work(*inputs)
            except Exception as error:
                if not may_pass(error, run.settings):
                    raise
                logger.warning("%s failed, and is tried again in %g s. %s", name, wait, error)
            time.sleep(wait)
        return work(*inputs)

    return replace(run, runner=step)
