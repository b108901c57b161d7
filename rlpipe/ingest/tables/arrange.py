"""From a table's rows, in any order, to episodes with rewards."""

import re
from pathlib import Path

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags
from rlpipe.errors import InputError
from rlpipe.ingest.checks.ends import every
from rlpipe.ingest.checks.selection import BAD_ROW_ADVICE
from rlpipe.ingest.decoded import NO_ID
from rlpipe.ingest.findings import Findings, Level
from rlpipe.ingest.log import Log
from rlpipe.ingest.tables.expression import expressions_of, variables_of
from rlpipe.ingest.tables.grid import hold, latest, put_on_grid
from rlpipe.ingest.tables.ordering import is_too_coarse, put_in_order
from rlpipe.text import count

GAP = 1.5
"""Rows this many usual steps apart have lost one between them."""
UNIX_TIMES = (9e8, 4.2e9)
SERIAL_DAYS = (36_526, 55_000)  # The years 2000 to 2050.
SERIAL_1970 = 25_569


def arrange(log: Log, data: DataSettings, scratch: Path, findings: Findings) -> None:
    """`scratch` is a file to keep rewritten records in."""
    if "episode" in log.header.held:
        ids = log.column("episode")
        log.computed["episode"] = ids[np.maximum(latest(ids != NO_ID), 0)]
    key = _choose_key(log, data, findings)
    _drop_unplaced(log, key, data, findings)
    put_in_order(log, key, findings)
    if data.grid:
        put_on_grid(log, data, scratch, findings)
    elif log.header.held.keys() - {"episode"}:
        hold(log, scratch)
    if (repeated := log.computed.pop("repeated")).any():
        text = (
            f"duplicates of {count(repeated.sum(), 'row')} are dropped, as where exports overlap."
        )
        level: Level = "warning" if "episode" in log else "info"
        findings.add(level, "overlap", text, log.place(int(repeated.argmax())))
        findings.drop(repeated.sum(), "a duplicate of another row")
        log.keep(~repeated)
    last = log.flag("end") | log.flag("before_unplaced")
    log.computed["end"] = last | _gaps(log, last, key, data, findings)
    log.open_ended = "episode" not in log
    log.computed["idle"] = log.flag("end") & ~np.roll(log.flag("end"), 1) & _actionless(log)
    if data.reward or data.terminal:
        _compute(log, data, findings)
    for name in ("episode", "step", "before_unplaced"):
        log.computed.pop(name, None)


def _choose_key(log: Log, data: DataSettings, findings: Findings) -> str | None:
    """The column to order the rows by."""
    counted = "step" in log and "episode" in log
    if "time" in log and (not counted or data.grid or data.max_gap or data.window.days):
        _settle_times(log, findings)
    if data.grid:
        return "time" if "time" in log else None
    for key in ("step", "time") if counted else ("time", "step"):
        if key not in log or (key == "time" and "time" not in log.computed):
            continue
        replaceable = "episode" in log or (key == "time" and "step" in log)
        if not (replaceable and is_too_coarse(log, key)):
            return key
        text = (
            f"different rows share a value of {log.column_name(key)!r}, so it does not order them."
        )
        findings.add("warning", "coarse-order", text, log.place())
    return None


def _actionless(log: Log) -> Flags:
    missing: Flags = np.isnan(log.decoded.records()["action"][:, 0])
    missing = missing if log.order is None else missing[log.order]
    rows = np.flatnonzero(missing)
    records = rows if log.order is None else log.order[rows]
    missing[rows] = np.isnan(log.decoded.records()["action"][records]).all(1)
    return missing


def _settle_times(log: Log, findings: Findings) -> None:
    times, month_first = (
        np.where(np.isinf(values), np.nan, values)
        for values in map(log.column, ("time", "month_first"))
    )
    lost, also_lost = np.isnan(times).sum(), np.isnan(month_first).sum()
    shifts = (times - month_first)[~np.isnan(times - month_first)]
    if also_lost < lost:
        times = month_first
    elif also_lost == lost and len(shifts) and (shifts != shifts[0]).any():
        row = int(np.nanargmax(times != month_first))
        raise InputError(
            f"{log.place(row, 'time')}: the dates can be read with the day or the month first. Set "
            "data.time_format, for example to '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'."
        )
    known = times[np.isfinite(times)]
    for unit, name in ((1, "seconds"), (1e3, "milliseconds"), (1e6, "µs"), (1e9, "nanoseconds")):
        if log.header.dated or not len(known):
            break
        if UNIX_TIMES[0] < known.min() / unit <= known.max() / unit < UNIX_TIMES[1]:
            times, log.header.dated = times / unit, True
            findings.add("info", "time", f"times are read as {name} since 1970.", log.place())
    called_date = re.search("date|stamp", log.column_name("time"), re.IGNORECASE)
    serial = len(known) and SERIAL_DAYS[0] < known.min() <= known.max() < SERIAL_DAYS[1]
    if called_date and serial and not log.header.dated:
        times, log.header.dated = np.round((times - SERIAL_1970) * 86400, 3), True
        text = "times are read as a spreadsheet's serial dates, which count days from 1900."
        findings.add("warning", "time", text, log.place())
    log.computed["time"] = times


def _drop_unplaced(log: Log, key: str | None, data: DataSettings, findings: Findings) -> None:
    """Rows without an episode, step or time cannot be put anywhere."""
    missing = {"episode": log.column("episode") == NO_ID} if "episode" in log else {}
    if key:
        missing[key] = ~np.isfinite(keys := log.column(key))
        if missing[key].any() and "episode" in log and not data.grid:
            closing = missing[key] & _actionless(log)
            log.computed[key] = np.where(closing, np.inf, keys)
            missing[key] &= ~closing
    lost = np.zeros(len(log), bool)
    for role, rows in missing.items():
        if rows.any():
            lost |= rows
            text = f"the {role} is missing or cannot be read, in {count(rows.sum(), 'row')}."
            text += " data.time_format says how dates are written." if role == "time" else ""
            place = log.place(int(rows.argmax()), role)
            if lost.all():
                raise InputError(f"{place}: {text} `data.columns.{role}: []` does without it.")
            if data.bad_rows == "error":
                findings.add("error", "bad-rows", text + BAD_ROW_ADVICE, place)
            else:
                findings.add("warning", "bad-rows", text, place)
    if lost.any():
        findings.drop(lost.sum(), "no episode, step or time")
        # Their episode is cut there, and counts as having a bad row.
        log.computed["before_unplaced"] = np.append(lost[1:], False)
        log.computed["spoilt"] = np.append(lost[1:], False) | np.append(False, lost[:-1])
        log.keep(~lost)


def _gaps(log: Log, last: Flags, key: str | None, data: DataSettings, findings: Findings) -> Flags:
    """Rows after which some are missing, so that the following one is not their next."""
    gaps = np.zeros(len(log), bool)
    if data.max_gap and "time" not in log:
        raise InputError(f"{log.place()}: data.max_gap needs a time column, in data.columns.time.")
    if "step" in log and key == "time" and not data.grid:
        # The clock gave the order, but the counter knows better which steps are missing.
        gaps |= np.append(np.diff(log.column(key := "step")) < 0, False)
    longest = GAP * data.grid if data.grid else data.max_gap
    for role in dict.fromkeys(filter(None, (key, "time" if longest else None))):
        with np.errstate(invalid="ignore"):
            steps = np.diff(log.column(role), append=np.nan)
        steps[last | gaps | log.flagged() | ~np.isfinite(steps)] = np.nan
        if role == "time" and longest:
            found = steps > longest
        elif "next_observation" not in log:
            found = _unusual(log, role, steps, findings)
        else:
            continue
        if found.any():
            text = (
                f"{count(found.sum(), 'gap')} in {log.column_name(role)!r}, the longest of "
                f"{steps[found].max():g}{' s' if role == 'time' and log.header.dated else ''}, "
                "split the episodes."
            )
            text += " data.max_gap allows longer ones." if role == "time" else ""
            level: Level = "warning" if "episode" in log else "info"
            findings.add(level, "gaps", text, log.place(int(found.argmax())))
            gaps |= found
    return gaps


def _unusual(log: Log, role: str, steps: Array, findings: Findings) -> Flags:
    known = steps[~np.isnan(steps)]
    if not len(known):
        return np.zeros(len(steps), bool)
    usual = float(np.quantile(known[:1_000_000], 0.5, method="lower"))
    uneven = ((known > GAP * usual) | (known < usual / GAP)).mean()
    if (known < usual / GAP).mean() > 0.01 or uneven > 0.25:
        text = (
            f"{log.column_name(role)!r} moves in uneven steps ({uneven:.0%} are far from the usual "
            f"{usual:g}), and each counts as one."
        )
        text += " data.grid makes them even." if role == "time" else ""
        findings.add("warning", "uneven-steps", text, log.place())
    # Where episodes are marked, a clock that is not steady may only show how long a step took.
    marked = role == "time" and ("episode" in log or log.flagged().any())
    if marked and (np.abs(known - usual) > 0.02 * usual).mean() > 0.25:
        return np.zeros(len(steps), bool)
    if uneven > 0.25:
        return steps > 10 * usual
    return steps > GAP * usual


def _compute(log: Log, data: DataSettings, findings: Findings) -> None:
    expressions = expressions_of(data.reward, data.terminal)
    extra = log.column("extra") if "extra" in log else np.zeros((len(log), 0))
    columns = dict(zip(variables_of(expressions), extra.T, strict=True))
    # `next` and `prev` must not reach over any end, so all of them are fixed now.
    idle = log.flag("idle")
    last = log.flag("end") | (log.flagged() & ~np.roll(idle, -1))
    if data.time_limit and log.open_ended:
        last |= every(data.time_limit, last, ~idle)
    log.computed["end"], log.open_ended = last, False
    if "reward" in expressions:
        log.computed["reward"], complete = expressions["reward"].evaluate(columns, last)
        log.computed["idle"] = idle | ~complete
        log.header.roles["reward"] = [expressions["reward"].setting]
    if "terminal" in expressions:
        values, complete = expressions["terminal"].evaluate(columns, last)
        ended = np.where(complete, np.sign(np.abs(values)), 0)
        log.computed["terminated"] = np.maximum(ended, log.flag("terminated"))
        log.header.roles["terminated"] = [expressions["terminal"].setting]
        _end_at_terminals(log, last, findings)


def _end_at_terminals(log: Log, last: Flags, findings: Findings) -> None:
    ended = log.flag("terminated")
    if "episode" not in log:
        log.computed["end"] = last | ended
        return
    earlier = np.append(-1, latest(ended)[:-1])
    over = earlier >= latest(np.roll(last, 1))
    closing = over & ~np.roll(over, 1)
    log.computed["idle"] = log.flag("idle") | closing
    log.computed["end"] = last | closing
    findings.drop((over & ~closing).sum(), "after the end that data.terminal gives")
    log.keep(~over | closing)
