"""From log files to a dataset: the one checker that `inspect` and ingest share."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import Dataset, DatasetWriter, Layout, write_empty_dataset
from rlpipe.data.image_store import ImageStore
from rlpipe.envs.make import describe_env
from rlpipe.errors import InputError
from rlpipe.formulas.columns import plain
from rlpipe.ingest.checks.autoreset import set_resets_aside
from rlpipe.ingest.checks.holds import with_found_holds
from rlpipe.ingest.checks.profile import Profile, complete_bounds, report_constants, report_untried
from rlpipe.ingest.checks.selection import Selection, select
from rlpipe.ingest.checks.task import Task, agree_on_task
from rlpipe.ingest.decode import read_logs
from rlpipe.ingest.derived import ClockChoice, derive
from rlpipe.ingest.findings import Finding, Findings, LogSummary, SourceSummary, log_warnings
from rlpipe.ingest.limits import Limits, limited, with_given_values
from rlpipe.ingest.log import Log
from rlpipe.ingest.names import TIME_UNITS
from rlpipe.ingest.packing import copy_images, keep_test_steps, pack
from rlpipe.ingest.sources import Logs, find_sources, within_days
from rlpipe.ingest.tables.grid import FIXED_ROWS
from rlpipe.progress import Progress, silent
from rlpipe.spaces.specs import Spaces


def inspect(
    data: DataSettings, env: EnvSettings | None = None, out: Path | None = None
) -> LogSummary:
    """What ingest would refuse is a finding of level `error`, if the log can be read at all."""
    return read(Logs(within_days(find_sources(data), data.window.days)), data, env, out)


def write_no_log(env: EnvSettings, out: Path, image_size: int | None, limits: Limits) -> LogSummary:
    """What stands in for the log of a pipeline without `data`: the spaces, and no rows."""
    spaces = describe_env(env).spaces
    action = with_given_values(spaces.action, limits)
    if not all(map(math.isfinite, action.low + action.high)):
        raise InputError(
            f"{env.label} has unbounded actions, and there is no log to take bounds from. Give "
            "its action space finite ones."
        )
    spaces = Spaces(observation=spaces.observation.brought_to(image_size), action=action)
    write_empty_dataset(out, spaces)
    return LogSummary(
        observation_size=spaces.observation.size,
        images={image.label: image.shape for image in spaces.observation.images},
        action=str(action),
        action_parts=dict(zip(action.labels, map(str, action.parts), strict=True)),
    )


def read(
    given: Logs,
    data: DataSettings,
    env: EnvSettings | None,
    out: Path | None,
    progress: Progress = silent,
    image_size: int | None = None,
    limits: Limits | None = None,
    clock: ClockChoice = False,
) -> LogSummary:
    """Check the logs. With `out`, refuse them on errors, or else write the dataset there."""
    findings, limits = Findings(), limits or {}
    with tempfile.TemporaryDirectory(prefix="rlpipe-", dir=out) as folder:
        logs = read_logs(given.files, data, Path(folder), findings, given.contents, progress)
        if given.experience:
            scratch = Path(tempfile.mkdtemp(dir=folder))
            for log in read_logs(given.experience, data, scratch, findings):
                log.windowed = False
                logs.append(log)
        task = agree_on_task(logs, env, limits, image_size)
        summary = _convert(logs, task, limits, clock, out, progress)
    unit, *others = {seconds_per_unit(log) for log in logs}
    movable = not others and not any(role in log for log in logs for role in FIXED_ROWS)
    if not (out and unit and movable and given.period and (period := given.period(Dataset(out)))):
        return summary
    text = (
        f"The log has a row every {summary.period:g} s, which is far faster than the plant. So the "
        f"model and the policy take a step every {period:g} s. data.grid chooses another period."
    )
    data, given = data.changed(grid=period / unit), replace(given, period=None)
    summary = read(given, data, env, out, progress, image_size, limits, clock)
    summary.findings.insert(0, Finding(level="warning", kind="period", message=text))
    log_warnings(summary.findings[:1])
    return summary


def _convert(
    logs: list[Log],
    task: Task,
    limits: Limits,
    clock: ClockChoice,
    out: Path | None,
    progress: Progress,
) -> LogSummary:
    chosen, findings = choose_rows(logs, logs[0].data, task), logs[0].findings
    transitions = sum(int(selection.used.sum()) for selection in chosen)
    require_some(transitions, findings)
    if out:
        findings.refuse_errors()

    layout = Layout.of(Spaces(observation=task.observation, action=task.action), task.masked)
    writer = DatasetWriter(out, layout) if out else None
    images = ImageStore.of(task.observation, out) if out else None
    profiles = [Profile(log, task) for log in logs]
    done = 0
    for selection, profile in zip(chosen, profiles, strict=True):
        log = selection.log
        source = images and log.decoded.images()
        for rows in pack(selection, layout, task, profile):
            if writer:
                writer.append(rows)
            if images and source:
                keys = layout.image_keys(rows)
                copy_images(keys, source, log.header.observation, images, task.observation)
            progress("ingest", done := done + len(rows), transitions)
        profile.report()
    report_constants(profiles, findings)
    if transitions:
        report_untried(task.action, profiles, findings)
    if task.env is None and sum(int((each.used & each.last).sum()) for each in chosen) == 1:
        text = (
            "The log is one episode, so without `simulator` none can be held out to judge a "
            "policy on. data.episode_length splits it."
        )
        findings.add("warning", "one-episode", text)
    action = complete_bounds(task.action, profiles, findings) if transitions else task.action
    action = action.changed(period=_period(chosen))
    # An environment keeps its own rules, and a mask already says what is allowed.
    if not (task.env or task.masked) and all(
        log.header.table and log.width("action") == action.columns for log in logs
    ):
        action = with_found_holds(action, chosen, limits)
    parts = limited(action, limits).parts if transitions else action.parts
    spaces = Spaces(observation=task.observation, action=action)
    if out and writer:
        writer.finish(spaces)
        keep_test_steps(chosen, action, out)
    if transitions:
        spaces = derive(spaces, chosen, clock, out)
    if out:
        log_warnings(findings.as_list())
    summary = _summarize(chosen, spaces, transitions, findings)
    summary.action_parts = dict(zip(action.labels, map(str, parts), strict=True))
    return summary


def choose_rows(logs: list[Log], data: DataSettings, task: Task) -> list[Selection]:
    for log in logs:
        if "reward" not in log:
            text = (
                "there is no reward. Name its column in data.columns.reward, or compute it with "
                "data.reward."
            )
            log.note("error", "no-reward", text)
        set_resets_aside(log)
    return select(logs, data, task)


def require_some(transitions: int, findings: Findings) -> None:
    if not transitions:
        findings.add("error", "empty", findings.why_nothing_is_left())


def _summarize(
    chosen: list[Selection], spaces: Spaces, transitions: int, findings: Findings
) -> LogSummary:
    logs = [selection.log for selection in chosen]
    returns = np.concatenate([selection.returns for selection in chosen])
    rewarded = len(returns) > 0 and all("reward" in log for log in logs)
    headers = [log.header for log in logs]
    action = spaces.action
    bounded = bool(action.amounts) and transitions > 0
    return findings.summary(
        returns if rewarded else None,
        np.concatenate([selection.lengths for selection in chosen]),
        list(map(source_of, logs)),
        transitions=transitions,
        kept_return=np.concatenate([s.kept_returns for s in chosen]).mean() if rewarded else None,
        observation_size=spaces.observation.size,
        images={image.label: image.shape for image in spaces.observation.images},
        action=str(action),
        terminals=sum(int((each.used & each.terminal).sum()) for each in chosen),
        period=action.period,
        action_bounds=(list(action.low), list(action.high)) if bounded else None,
        env=next((header.env for header in headers if header.env), None),
        reference_scores=next(filter(None, (each.reference_scores for each in headers)), None),
    )


def _period(chosen: list[Selection]) -> float | None:
    steps = [
        np.diff(each.log.column("time"))[(each.used & ~each.log.flag("end"))[:-1]] * unit
        for each in chosen
        if (unit := seconds_per_unit(each.log))
    ]
    known = np.concatenate([[], *steps])
    known = known[np.isfinite(known) & (known > 0)]
    return round(float(np.median(known)), 6) if len(known) else None


def seconds_per_unit(log: Log) -> float | None:
    if log.header.dated:
        return 1
    if "time" not in log.computed:
        return None
    return TIME_UNITS.get(plain(log.column_name("time")).split("_")[-1], 1)


def source_of(log: Log) -> SourceSummary:
    return SourceSummary(
        file=log.files[0].label,
        files=len(log.files),
        format=log.header.format,
        table=log.header.table,
        rows=log.rows_read,
        roles=log.header.roles,
        unused=log.header.unused,
    )
