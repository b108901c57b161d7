"""What people see of a pipeline in Prefect's pages. An artifact's key gathers its history."""

import logging
import re
import time
from base64 import b64encode
from collections.abc import Callable
from typing import Any
from uuid import UUID

from prefect import artifacts
from prefect.context import FlowRunContext
from prefect.runtime import task_run
from prefect.settings import temporary_settings

from rlpipe.progress import ProgressLines
from rlpipe.report.charts import Plot
from rlpipe.stages.base import TrainingResult
from rlpipe.stages.fit import FitResult
from rlpipe.stages.promote import PromotionResult
from rlpipe.stages.report import score_rows, verdict_markdown
from rlpipe.stages.validate import ValidationResult
from rlpipe.store.documents import digest_of

logger = logging.getLogger(__name__)

_SECONDS_AFTER_A_FAILURE = 60
_MADE_UP = re.compile("[a-z]+-[a-z]+")
_WIDTH, _HEIGHT = 560, 240


class Publisher(ProgressLines):
    """A pipeline's progress and results. A server that does not take them fails no run."""

    def __init__(self, name: str, subject: str = "") -> None:
        super().__init__(logger.info)
        self._name, self._subject = name, subject
        self._bars: dict[tuple[str | None, str], UUID] = {}
        self._next_try = 0.0

    def label_flow_run(self) -> None:
        """Tag it with the pipeline, and put that before a name that Prefect made up."""
        context, tag = FlowRunContext.get(), f"pipeline:{self._name}"
        if not (context and (this := context.flow_run)) or tag in this.tags:
            return
        this.tags = [*this.tags, tag]
        if context.flow and not context.flow.flow_run_name and _MADE_UP.fullmatch(this.name):
            this.name = f"{self._name} {this.name}"
        self._call(context.client.update_flow_run, this.id, name=this.name, tags=this.tags)

    def show(self, task: str, done: int, total: int, note: str) -> None:
        super().show(task, done, total, note)
        percent, bar = 100 * done / total if total else 100, (task_run.id, task)
        if bar in self._bars:
            self._call(artifacts.update_progress_artifact, self._bars[bar], percent)
        elif made := self._create(artifacts.create_progress_artifact, percent, f"{task} progress"):
            self._bars[bar] = made

    def stage(self, stage: str, result: object) -> None:
        for (task, _), bar in self._bars.items():  # It may have needed fewer steps than it allowed.
            if task == task_run.id:
                self._call(artifacts.update_progress_artifact, bar, 100)
        if isinstance(result, FitResult):
            header, *rows = result.table()
            self.table([dict(zip(header, row, strict=True)) for row in rows], "model errors")
        elif isinstance(result, TrainingResult) and result.curve:
            self._create(artifacts.create_image_artifact, _picture(result.curve), f"{stage} curve")
        elif isinstance(result, ValidationResult):
            self.table(score_rows(result), "scores")

    def report(self, verdict: PromotionResult, file: str | None) -> None:
        where = f"\n\nThe whole report, with its charts:\n\n    {file}"
        self._create(
            artifacts.create_markdown_artifact, verdict_markdown(verdict) + where, "report"
        )

    def table(self, rows: list[dict[str, Any]], what: str) -> None:
        self._create(artifacts.create_table_artifact, rows, what)

    def _create(self, create: Callable[..., Any], content: Any, what: str) -> Any:
        what = f"{self._subject} {what}".strip()
        key = f"{_slug(self._name)}-{_slug(what.replace(' ', '-'))}"
        return self._call(create, content, key=key, description=f"`{self._name}`: {what}")

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if time.monotonic() < self._next_try:
            return None
        try:  # Training waits for this, and Prefect's own retries last a minute.
            with temporary_settings({"client.max_retries": 2}):
                return function(*arguments, **options)
        except Exception as error:
            self._next_try = time.monotonic() + _SECONDS_AFTER_A_FAILURE
            logger.warning("Prefect did not take an artifact. Results are in the store. %s", error)
            return None


def _slug(name: str) -> str:
    """Keys have only small letters, digits and dashes, and two names must not share one."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    return slug if slug == name else f"{slug}-{digest_of(name)[:6]}".lstrip("-")


def _picture(curve: list[tuple[int, float]]) -> str:
    """As a data URL, since the store may be out of the browser's reach."""
    plot = Plot.over_steps(curve)
    parts = [
        f'<text x="{plot.x.right(step)}%" y="100%" dy="18" text-anchor="middle">{label}</text>'
        for step, label in plot.x.ticks()
    ]
    for value, label in plot.y.ticks():
        y = f"{plot.y.down(value)}%"
        parts.append(f'<line x2="100%" y1="{y}" y2="{y}" stroke="#ddd"/>')
        parts.append(f'<text x="-6" y="{y}" dy="4" text-anchor="end">{label}</text>')
    line = " ".join(f"{x * _WIDTH / 100},{y * _HEIGHT / 100}" for x, y in plot.places)
    parts += [f'<circle cx="{x}%" cy="{y}%" r="3" fill="#2563eb"/>' for x, y in plot.places]
    svg = f"""\
<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH + 100}" height="{_HEIGHT + 64}"
 font-family="sans-serif" font-size="12" style="background: white">
<text x="70" y="18">mean return, by step</text>
<svg x="70" y="32" width="{_WIDTH}" height="{_HEIGHT}" overflow="visible">{"".join(parts)}
<polyline points="{line}" fill="none" stroke="#2563eb" stroke-width="2"/></svg></svg>"""
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
