"""The report of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from rlpipe.config.validation import Margins
from rlpipe.data.drift import Drift
from rlpipe.ingest.findings import LogSummary
from rlpipe.report.charts import Axis, Plot, Point
from rlpipe.report.page import render
from rlpipe.report.plant import PlantCharts
from rlpipe.serving.record import ServiceRecord
from rlpipe.store.registry_records import Entry
from rlpipe.validation.evidence import BASELINE, CHAMPION, PID, Evidence
from rlpipe.validation.margins import measured
from rlpipe.validation.summary import Summary

HEADLINES = {
    "promoted": "Promoted",
    "refused": "Not promoted",
    "held": "On hold",
    "awaiting_approval": "Awaiting approval",
}
POLICY_OF = {"pretrain": "pretrained", "rehearse": "rehearsed", "finetune": "finetuned"}
_SHARE = "offline_share"
_MOST_DOTS = 1_000


@dataclass(frozen=True)
class Training:
    stage: str
    algorithm: str
    steps: int
    curve: Sequence[Point]
    metrics: Mapping[str, Sequence[Point]]
    warnings: Sequence[str]
    overrides: int
    choice: str | None = None

    @property
    def policy(self) -> str:
        return POLICY_OF[self.stage]

    @property
    def unit(self) -> str:
        return "updates" if self.stage == "pretrain" or self.algorithm == "bptt" else "frames"


@dataclass(frozen=True)
class RunReport:
    name: str
    entry: Entry
    summary: Summary
    evidence: Evidence
    log: LogSummary
    drift: Drift | None
    trainings: Sequence[Training]
    settings: dict[str, Any]
    lineage: Sequence[tuple[str, str]]
    service: ServiceRecord | None

    def html(self) -> str:
        intervals = [*self.summary.scores.values(), *filter(None, [self.summary.log])]
        return render(
            "run.html",
            **vars(self),
            headline=HEADLINES[self.entry.event],
            reason=self._reason(),
            roles=self._roles(),
            charts=self.evidence.plant and PlantCharts(self.evidence.plant),
            margins=self._margins(),
            logged=self._logged,
            panes=self._panes(),
            pairs=self._pairs(),
            ruler=Axis.around(edge for each in intervals for edge in (each.low, each.high)),
            losses=[(each, _losses(each)) for each in self.trainings],
            settings_text=yaml.safe_dump(
                self.settings, sort_keys=False, allow_unicode=True, default_flow_style=None
            ),
        )

    def _reason(self) -> str:
        """Without the advice, which has lines of its own."""
        reason = self.entry.reason
        for line in self.summary.advice:
            reason = reason.replace(f" {line}", "")
        return reason

    def _roles(self) -> dict[str, str]:
        baseline = "logged controller" if self.evidence.baseline == "log" else BASELINE
        others = {PID: "retuned PID", BASELINE: baseline, CHAMPION: CHAMPION}
        return others | {self.summary.candidate: "candidate"}

    def _margins(self) -> dict[str, Margins]:
        test, roles = self.evidence.test, self._roles()
        found = {name: measured(test[name], test.get(BASELINE)) for name in test if name in roles}
        return {name: each for name, each in found.items() if each}

    @property
    def _logged(self) -> float | None:
        """The log's mean return, where that can be set beside those of training's episodes."""
        if self.evidence.estimated or self.summary.incomparable or self.summary.compared:
            return None
        return self.evidence.baseline_mean if self.evidence.log else self.log.mean_return

    def _panes(self) -> list[dict[str, Any]]:
        """The learning curve: a pane for each stage, all on one axis of returns."""
        returns = [value for each in self.trainings for _, value in each.curve]
        if not returns:
            return []
        y = Axis.around(returns + ([] if self._logged is None else [self._logged]))
        return [
            {
                "training": each,
                "plot": Plot.over_steps(each.curve, y, each.steps),
                "share": Plot.over_steps(each.metrics.get(_SHARE, []), Axis(0, 1), each.steps),
            }
            for each in self.trainings
        ]

    def _pairs(self) -> list[dict[str, Any]]:
        """The candidate against each other policy, case by case."""
        own, pairs = self.evidence.test[self.evidence.candidate].values, []
        for name, gain in self.summary.differences.items():
            if name not in self.evidence.test:  # The log has other episodes.
                continue
            points = list(zip(self.evidence.test[name].values, own, strict=True))
            axis = Axis.around(value for point in points for value in point)
            wins = sum(ours > theirs for theirs, ours in points)
            plot = Plot(axis, axis, points[:_MOST_DOTS])
            pairs.append({"name": name, "gain": gain, "wins": wins, "of": len(own), "plot": plot})
        return pairs


def _losses(training: Training) -> dict[str, Plot]:
    names = sorted(training.metrics, key=lambda name: (not name.startswith("loss"), name))
    plots = {name: Plot.over_steps(training.metrics[name], end=training.steps) for name in names}
    return {name: plot for name, plot in plots.items() if plot.points and name != _SHARE}
