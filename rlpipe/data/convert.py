"""From decoded files to a dataset: the one checker that `inspect` and ingest share."""

import logging
from pathlib import Path

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import DatasetWriter, Layout
from rlpipe.data.findings import Findings, LogSummary, SourceSummary
from rlpipe.data.log import Log
from rlpipe.data.packing import pack
from rlpipe.data.part import Array
from rlpipe.data.profile import Profile, complete_bounds, report_constants
from rlpipe.data.selection import Selection, select
from rlpipe.data.task import agree_on_task
from rlpipe.progress import Progress, silent
from rlpipe.spaces import Spaces

logger = logging.getLogger(__name__)


def convert(
    logs: list[Log],
    data: DataSettings,
    env: EnvSettings | None,
    findings: Findings,
    out: Path | None,
    progress: Progress = silent,
) -> LogSummary:
    """Check the logs. With `out`, refuse them on errors, or else write the dataset there."""
    task = agree_on_task(logs, data, env, findings)
    for log in logs:
        if "reward" not in log:
            text = (
                "there is no reward. Name its column in data.columns.reward, or compute it with "
                "data.reward."
            )
            findings.add("error", "no-reward", text, log.place())
    chosen = select(logs, data, task, findings)
    transitions = sum(int(selection.used.sum()) for selection in chosen)
    if not transitions:
        why = "; ".join(f"{reason} ({rows:,})" for reason, rows in findings.dropped.items())
        findings.add("error", "empty", f"No transition is left. Rows were dropped: {why}.")
    if out:
        findings.refuse_errors()

    layout = Layout.of(Spaces(observation=task.observation, action=task.action), task.masked)
    writer = DatasetWriter(out, layout) if out else None
    profiles = [Profile(log, task) for log in logs]
    done = 0
    for selection, profile in zip(chosen, profiles, strict=True):
        for rows in pack(selection, layout, data, task, profile):
            if writer:
                writer.append(rows)
            progress("ingest", done := done + len(rows), transitions)
        profile.report(data, findings)
    report_constants(profiles, findings)
    action = complete_bounds(task.action, profiles, findings) if transitions else task.action
    spaces = Spaces(observation=task.observation, action=action)
    if writer:
        writer.finish(spaces)
        for finding in findings.as_list():
            if finding.level == "warning":
                logger.warning("%s", finding.message)
    return _summarize(chosen, spaces, transitions, findings)


def _summarize(
    chosen: list[Selection], spaces: Spaces, transitions: int, findings: Findings
) -> LogSummary:
    logs = [selection.log for selection in chosen]
    returns = np.concatenate([selection.returns for selection in chosen])
    rewarded = len(returns) > 0 and all("reward" in log for log in logs)
    headers = [log.header for log in logs]
    action = spaces.action
    bounded = action.kind == "continuous" and transitions > 0
    return LogSummary(
        episodes=len(returns),
        transitions=transitions,
        mean_return=returns.mean() if rewarded else None,
        observation_size=spaces.observation.size,
        action=str(action),
        findings=findings.as_list(),
        rows=sum(log.rows_read for log in logs),
        dropped=dict(findings.dropped),
        terminals=sum(int((each.used & each.terminal).sum()) for each in chosen),
        returns=_spread(returns) if rewarded else {},
        lengths=_spread(np.concatenate([selection.lengths for selection in chosen])),
        action_bounds=(list(action.low), list(action.high)) if bounded else None,
        sources=[
            SourceSummary(
                file=log.files[0].label,
                files=len(log.files),
                format=log.header.format,
                table=log.header.table,
                rows=log.rows_read,
                roles=log.header.roles,
                unused=log.header.unused,
            )
            for log in logs
        ],
        env=next((header.env for header in headers if header.env), None),
        reference_scores=next(filter(None, (each.reference_scores for each in headers)), None),
    )


def _spread(values: Array) -> dict[str, float]:
    if not len(values):
        return {}
    quartiles = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    names = ("min", "p25", "median", "p75", "max", "std")
    return dict(zip(names, [*quartiles, float(values.std())], strict=True))
