"""How long work reports its advance. Messages go through the `rlpipe` logger instead."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int, note: str = "") -> None: ...


def silent(task: str, done: int, total: int, note: str = "") -> None:
    """Report to nobody."""
