"""The settings of each kind of task. A kind's module is imported only when a file asks for it."""

import functools
import importlib
import operator
from typing import Any, get_args

from rlpipe.config.pipeline import KindName, PipelineSettings

KINDS: tuple[KindName, ...] = get_args(KindName)


def pipeline_class(kind: KindName) -> type[PipelineSettings]:
    module = importlib.import_module(f"rlpipe.config.{kind}")
    found: type[PipelineSettings] = getattr(module, f"{kind.title()}Pipeline")
    return found


def any_pipeline() -> Any:
    """The union of them all, to ask what a key may hold in some kind of file."""
    return functools.reduce(operator.or_, map(pipeline_class, KINDS))
