"""A run of a pipeline inside a flow run, with rlpipe's messages as Prefect's logs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from prefect import flow_engine, get_run_logger
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import MissingContextError

from rlpipe.allocator import claim_process
from rlpipe.config.load import load_pipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import StoppedError
from rlpipe.pipeline import run_of
from rlpipe.progress import routed_to
from rlpipe.stages.base import Run

from .artifacts import Publisher
from .events import announce_failure
from .parameters import resolve

_maintain_lease = getattr(flow_engine, "maintain_concurrency_lease", None)


def _maintain_leniently(*arguments: Any, **options: Any) -> Any:
    """A lost concurrency slot is a warning for rlpipe's flows, whose store keeps runs apart.

    Prefect would end the run at once, as in any outage of the server, and has no setting for it.
    """
    context = FlowRunContext.get()
    if context and context.flow and context.flow.fn.__module__.startswith(f"{__package__}."):
        options["raise_on_lease_renewal_failure"] = False
    return _maintain_lease(*arguments, **options)  # type: ignore[misc]


flow_engine.maintain_concurrency_lease = _maintain_leniently  # type: ignore[attr-defined]


class _ToPrefect(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._flow = get_run_logger()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            target = get_run_logger()
        except MissingContextError:  # on a thread of rlpipe's own
            target = self._flow
        target.log(record.levelno, "%s", record.getMessage())


@contextmanager
def in_prefect(settings: PipelineSettings, subject: str = "") -> Iterator[Run]:
    """A run whose messages and progress reach Prefect. `subject` keeps its artifacts apart."""
    publisher = Publisher(settings.name, subject)
    with routed_to(_ToPrefect()):
        publisher.label_flow_run()
        yield run_of(settings, publisher)


def publisher_of(run: Run) -> Publisher:
    assert isinstance(run.progress, Publisher)
    return run.progress


@contextmanager
def flow_run_of(
    pipeline: str | None, overrides: Sequence[str] | None, subject: str = ""
) -> Iterator[Run]:
    """The run that one of rlpipe's flows carries out. Its failure is an event."""
    name = None
    if deployed := bool(deployed_run()):  # and so has a process of its own
        claim_process()
    try:
        settings = load_pipeline(*resolve(pipeline, overrides, deployed))
        name = settings.name
        with in_prefect(settings, subject) as run:
            yield run
    except StoppedError:
        raise
    except Exception as error:
        announce_failure(name, error)
        raise


def deployed_run() -> FlowRun | None:
    """This flow run, if its parameters came through the server and not from the caller's Python."""
    context = FlowRunContext.get()
    this = context.flow_run if context else None
    return this if this and this.deployment_id else None
