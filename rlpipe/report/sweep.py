"""The report of a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlpipe.report.charts import Axis
from rlpipe.report.page import FORMAT, kept, render
from rlpipe.store.documents import digest_of
from rlpipe.store.store import Store

_STAGES = ("pretrained", "finetuned")


def write_sweep_report(
    store: Store, name: str, rows: Sequence[Mapping[str, Any]], winner: str | None
) -> Path:
    """A row has `label`, `seeds`, `failed`, and `pretrained` and `finetuned`.

    Those two are None, or hold `iqm`, `low`, `high` and each seed's score in `values`.
    """
    stages = [stage for stage in _STAGES if any(row[stage] for row in rows)]
    cells = [row[stage] for row in rows for stage in stages if row[stage]]
    ruler = Axis.around(x for cell in cells for x in (cell["low"], cell["high"], *cell["values"]))
    return kept(
        store,
        name,
        f"sweep-{digest_of([FORMAT, rows, winner])[:20]}",
        lambda: render(
            "sweep.html", name=name, rows=rows, winner=winner, stages=stages, ruler=ruler
        ),
    )
