"""`data.keep`: which of a table's rows to learn from."""

import numpy as np

from rlpipe.data.arrays import Array, Flags
from rlpipe.formulas.expression import Variable, expressions_of, variables_of
from rlpipe.ingest.log import Log

NOT_KEPT = "not chosen by data.keep"


def columns_of(log: Log) -> dict[Variable, Array]:
    extra = log.column("extra") if "extra" in log else np.zeros((len(log), 0))
    return dict(zip(variables_of(expressions_of(log.data)), extra.T, strict=True))


def kept(log: Log) -> Flags:
    """Of a log in order, whose held values are filled in."""
    keep = expressions_of(log.data).get("keep")
    return keep.holds(columns_of(log), log.flag("end")) if keep else np.ones(len(log), bool)


def refused_alone(log: Log) -> Flags:
    """The rows whose own cells show that they are not kept, in whatever order they are."""
    if not (keep := expressions_of(log.data).get("keep")):
        return np.zeros(len(log), bool)
    values, complete = keep.evaluate(columns_of(log), np.ones(len(log), bool))
    return np.asarray(complete & (values == 0))


def drop_rivals(log: Log) -> None:
    """Rows that are not kept cut no episode if a kept row has their time, as another unit's has."""
    refused = refused_alone(log)
    keys = [role for role in ("episode", "time", "step") if role in log]
    if not refused.any() or keys in ([], ["episode"]):
        return
    columns = [log.column(role) for role in keys]
    order = np.lexsort(columns)
    same = np.all([each[order][1:] == each[order][:-1] for each in columns], axis=0)
    moments = np.empty(len(log), np.int64)
    moments[order] = np.cumsum(np.append(False, ~same))
    rivals = refused & (np.bincount(moments, ~refused) > 0)[moments]
    log.drop(rivals, NOT_KEPT)
