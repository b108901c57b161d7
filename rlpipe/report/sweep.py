"""The report of a sweep."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rlpipe.report.charts import Axis, Plot, Point
from rlpipe.report.page import FORMAT, kept, render
from rlpipe.store.documents import digest_of
from rlpipe.store.store import Store

_STAGES = {
    "pretrained": "pretrain, updates",
    "rehearsed": "rehearse, simulated frames",
    "finetuned": "finetune, frames",
}
_COLOURS = 6

Records = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class _Curves:
    """One setting's learning curves in one stage."""

    colour: int
    label: str
    seeds: list[Plot]
    mean: Plot


def write_sweep_report(
    store: Store,
    name: str,
    rows: Records,
    winner: str | None,
    conclusion: str = "",
    comparisons: Records = (),
    runs: Records = (),
) -> Path:
    """`rows`, `comparisons` and `runs` are as in `rlpipe sweep --json`."""
    stages = [stage for stage in _STAGES if any(row.get(stage) for row in rows)]
    cells = [row[stage] for row in rows for stage in stages if row[stage]]
    ruler = Axis.around(x for cell in cells for x in (cell["low"], cell["high"], *cell["values"]))
    ends = [each[end] for each in comparisons for end in ("low", "high") if each[end] is not None]
    curved = {run["label"] for run in runs if run["curves"]}
    ranked = sorted(
        (row for row in rows if row["label"] in curved),
        key=lambda row: -max(row[stage]["iqm"] for stage in stages if row[stage]),
    )
    drawn = [row["label"] for row in ranked[:_COLOURS]]
    shown = {"rows": rows, "winner": winner, "comparisons": comparisons, "runs": runs}
    return kept(
        store,
        name,
        f"sweep-{digest_of([FORMAT, shown])[:20]}",
        lambda: render(
            "sweep.html",
            name=name,
            conclusion=conclusion,
            stages=stages,
            captions=_STAGES,
            ruler=ruler,
            lead_ruler=Axis.around([0, *ends]),
            panes=_panes([run for run in runs if run["label"] in drawn], drawn),
            drawn=drawn,
            undrawn=len(ranked) - len(drawn),
            **shown,
        ),
    )


def _panes(runs: Records, labels: Sequence[str]) -> dict[str, list[_Curves]]:
    """For each stage that has curves, those of each setting. All share one scale of return."""
    y = Axis.around(value for run in runs for curve in run["curves"].values() for _, value in curve)
    panes = defaultdict(list)
    for stage in _STAGES:
        having = [(run["label"], run["curves"][stage]) for run in runs if stage in run["curves"]]
        end = max((curve[-1][0] for _, curve in having), default=0)
        for colour, label in enumerate(labels):
            if curves := [curve for own, curve in having if own == label]:
                seeds = [Plot.over_steps(curve, y, end) for curve in curves]
                mean = Plot.over_steps(_mean(curves), y, end)
                panes[stage].append(_Curves(colour, label, seeds, mean))
    return dict(panes)


def _mean(curves: Sequence[Sequence[Point]]) -> list[Point]:
    """At the steps that every seed reached, so that one which stopped early makes no jump."""
    by_step = [dict(curve) for curve in curves]
    shared = [step for step in by_step[0] if all(step in each for each in by_step)]
    return [(step, fmean(each[step] for each in by_step)) for step in shared]
