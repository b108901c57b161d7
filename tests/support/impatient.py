"""The flow `sweep`, which takes a member for lost as soon as the tests' short lease has run out."""

from datetime import timedelta

from rlpipe.flows import members
from rlpipe.flows.sweep import sweep

__all__ = ["sweep"]

members._TO_TAKE_THE_LOCK = timedelta(seconds=10)
