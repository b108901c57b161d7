"""Keeping a healthy run alive when its deployment's concurrency slot cannot be renewed."""

from typing import Any

from prefect import flow_engine
from prefect.context import FlowRunContext


def outlast_lost_slots() -> None:
    """Make a lost slot a warning for rlpipe's flows, whose store keeps their runs apart anyway.

    Prefect would end the run at once, as in any outage of the server, and has no setting for it.
    """
    maintain = getattr(flow_engine, "maintain_concurrency_lease", None)
    if maintain is None:
        return

    def leniently(*arguments: Any, **options: Any) -> Any:
        context = FlowRunContext.get()
        if context and context.flow and context.flow.fn.__module__.startswith(f"{__package__}."):
            options["raise_on_lease_renewal_failure"] = False
        return maintain(*arguments, **options)

    flow_engine.maintain_concurrency_lease = leniently  # type: ignore[attr-defined]
