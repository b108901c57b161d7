"""From a table's rows, in any order, to episodes with rewards."""

from pathlib import Path

import numpy as np

from rlpipe.data.arrays import LOST, Array, Flags
from rlpipe.errors import InputError
from rlpipe.formulas.expression import expressions_of
from rlpipe.ingest.checks.ends import every
from rlpipe.ingest.decoded import NO_ID, Mark
from rlpipe.ingest.log import Log, unplaced
from rlpipe.ingest.tables.clock import settle_times
from rlpipe.ingest.tables.grid import GAP, hold, latest, put_on_grid
from rlpipe.ingest.tables.keeping import NOT_KEPT, columns_of, drop_rivals, kept, refused_alone
from rlpipe.ingest.tables.ordering import is_too_coarse, put_in_order
from rlpipe.ingest.tables.sentinels import lose_sentinels
from rlpipe.text import count


def arrange(log: Log, scratch: Path) -> None:
    """`scratch` is a file to keep rewritten records in."""
    if "episode" in log.header.held:
        ids = log.column("episode")
        log.computed["episode"] = ids[np.maximum(latest(ids != NO_ID), 0)]
    if "tag" not in log.header.roles and log.data.sentinels == "drop":
        lose_sentinels(log, ~refused_alone(log), scratch.with_suffix(".cleared"))
    drop_rivals(log)
    key = _choose_key(log)
    _drop_unplaced(log, key)
    if not len(log):
        return
    put_in_order(log, key)
    _mark_losses(log)
    if log.data.grid:
        put_on_grid(log, scratch)
    elif log.header.held.keys() - {"episode"}:
        hold(log, scratch)
    if (repeated := log.computed.pop("repeated")).any():
        text = (
            f"duplicates of {count(repeated.sum(), 'row')} are dropped, as where exports overlap."
        )
        log.note("warning" if "episode" in log else "info", "overlap", text, int(repeated.argmax()))
        log.drop(repeated, "a duplicate of another row")
    last = log.flag("end") | log.computed.pop("before_loss")
    if log.cuts:
        passed = np.searchsorted(np.sort(log.cuts), log.column("time"), "right")
        last |= np.diff(passed, append=0) > 0
    log.computed["end"] = last | _gaps(log, last, key)
    log.cut_out(~kept(log), NOT_KEPT)
    if not len(log):
        return
    log.open_ended = "episode" not in log
    log.computed["idle"] = log.flag("end") & ~np.roll(log.flag("end"), 1) & _actionless(log)
    if log.data.reward or log.data.terminal:
        _compute(log)
    for name in ("episode", "step", "marks"):
        log.computed.pop(name, None)


def _mark_losses(log: Log) -> None:
    """An episode is cut where its file lost rows, and counts as having a bad row."""
    before, after = log.marked(Mark.BEFORE_LOSS), log.marked(Mark.AFTER_LOSS)
    backwards = log.order is not None and 2 * (np.diff(log.order) == -1).sum() > len(log)
    log.computed |= {"before_loss": after if backwards else before, "spoilt": before | after}


def _choose_key(log: Log) -> str | None:
    """The column to order the rows by."""
    data = log.data
    only_time_named = data.columns.time and not data.columns.step
    counted = "step" in log and "episode" in log and not only_time_named
    needed = not counted or data.grid or data.max_gap or data.window.days or data.clock is True
    if needed and "time" in log and "time" not in log.computed:
        settle_times(log)
    if not len(log):
        return None
    if log.data.grid:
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
        log.note("warning", "coarse-order", text)
    return None


def _actionless(log: Log) -> Flags:
    missing: Flags = np.isnan(log.decoded.records()["action"][:, 0])
    missing = missing if log.order is None else missing[log.order]
    rows = np.flatnonzero(missing)
    missing[rows] = np.isnan(log.values("action", rows)).all(1)
    return missing


def _drop_unplaced(log: Log, key: str | None) -> None:
    """Rows without an episode, step or time cannot be put anywhere."""
    missing = {"episode": log.column("episode") == NO_ID} if "episode" in log else {}
    if key:
        missing[key] = ~np.isfinite(keys := log.column(key))
        if missing[key].any() and "episode" in log and not log.data.grid:
            closing = missing[key] & _actionless(log)
            log.computed[key] = np.where(closing, np.inf, keys)
            missing[key] &= ~closing
    lost = np.zeros(len(log), bool)
    for role, rows in missing.items():
        if rows.any():
            lost |= rows
            text = unplaced(log, role, rows)
            if lost.all():
                place = log.place(int(rows.argmax()), role)
                raise InputError(f"{place}: {text} `data.columns.{role}: []` does without it.")
            log.note_bad_rows(text, int(rows.argmax()), role)
    log.lose(lost, "no episode, step or time")


def _gaps(log: Log, last: Flags, key: str | None) -> Flags:
    """Rows after which some are missing, so that the following one is not their next."""
    gaps = np.zeros(len(log), bool)
    if log.data.max_gap and "time" not in log:
        raise InputError(f"{log.place()}: data.max_gap needs a time column, in data.columns.time.")
    if "step" in log and key == "time" and not log.data.grid:
        # The clock gave the order, but the counter knows better which steps are missing.
        gaps |= np.append(np.diff(log.column(key := "step")) < 0, False)
    longest = GAP * log.data.grid if log.data.grid else log.data.max_gap
    for role in dict.fromkeys(filter(None, (key, "time" if longest else None))):
        with np.errstate(invalid="ignore"):
            steps = np.diff(log.column(role), append=np.nan)
        steps[last | gaps | log.flagged() | ~np.isfinite(steps)] = np.nan
        if role == "time" and longest:
            found = steps > longest
        elif "next_observation" not in log:
            found = _unusual(log, role, steps)
        else:
            continue
        if found.any():
            text = (
                f"{count(found.sum(), 'gap')} in {log.column_name(role)!r}, the longest of "
                f"{steps[found].max():g}{' s' if role == 'time' and log.header.dated else ''}, "
                "split the episodes."
            )
            text += " data.max_gap allows longer ones." if role == "time" else ""
            log.note("warning" if "episode" in log else "info", "gaps", text, int(found.argmax()))
            gaps |= found
    return gaps


def _unusual(log: Log, role: str, steps: Array) -> Flags:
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
        log.note("warning", "uneven-steps", text)
    # Where episodes are marked, a clock that is not steady may only show how long a step took.
    marked = role == "time" and ("episode" in log or log.flagged().any())
    if marked and (np.abs(known - usual) > 0.02 * usual).mean() > 0.25:
        return np.zeros(len(steps), bool)
    if uneven > 0.25:
        return steps > 10 * usual
    return steps > GAP * usual


def _compute(log: Log) -> None:
    expressions, columns = expressions_of(log.data), columns_of(log)
    # `next` and `prev` must not reach over any end, so all of them are fixed now.
    idle = log.flag("idle")
    last = log.flag("end") | (log.flagged() & ~np.roll(idle, -1))
    if log.data.time_limit and log.open_ended:
        last |= every(log.data.time_limit, last, ~idle)
    log.computed["end"], log.open_ended = last, False
    if "reward" in expressions:
        log.computed["reward"], complete = expressions["reward"].evaluate(columns, last)
        log.computed["idle"] = idle | ~complete
        log.header.roles["reward"] = [expressions["reward"].setting]
    if "terminal" in expressions:
        values, complete = expressions["terminal"].evaluate(columns, last)
        ended = np.where(complete, np.where(values == LOST, LOST, np.sign(np.abs(values))), 0)
        log.computed["terminated"] = np.where(log.flag("terminated"), 1, ended)
        log.header.roles["terminated"] = [expressions["terminal"].setting]
        _end_at_terminals(log, last)


def _end_at_terminals(log: Log, last: Flags) -> None:
    ended = log.flag("terminated")
    if "episode" not in log:
        log.computed["end"] = last | ended
        return
    earlier = np.append(-1, latest(ended)[:-1])
    over = earlier >= latest(np.roll(last, 1))
    closing = over & ~np.roll(over, 1)
    log.computed["idle"] = log.flag("idle") | closing
    log.computed["end"] = last | closing
    log.drop(over & ~closing, "after the end that data.terminal gives")
