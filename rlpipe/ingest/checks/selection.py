"""Which rows become transitions: the window, copies of episodes, and bad rows."""

from dataclasses import dataclass

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.ingest.checks.ends import EndFinder, every, starts_of
from rlpipe.ingest.checks.scan import READING_LOST, Scan, scan
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.findings import Findings, Level
from rlpipe.ingest.log import Log
from rlpipe.text import count, some

LOST_READING = "a lost reading"
LOST_IN_ROW = "a grid point at which a tag has no good reading"


@dataclass
class Selection:
    log: Log
    used: Flags
    """The row becomes a transition."""
    last: Flags
    terminal: Flags
    returns: Array
    kept_returns: Array
    """Without the rewards of rows that give no transition."""
    lengths: Indices


class _Episodes:
    """A log's episodes, before any is dropped."""

    def __init__(self, log: Log, data: DataSettings, task: Task, findings: Findings) -> None:
        self.log = log
        self.scan: Scan = scan(log, task)
        self.ends = EndFinder(log, data, task, findings).find(self.scan.jumps)
        self.acting = ~log.flag("idle")
        self.last = self.ends.last
        if data.episode_length:
            self.last = self.last | every(data.episode_length, self.last, self.acting)
        self.starts = starts_of(self.last)
        self.sizes = np.diff(self.starts, append=len(log))
        self.lengths = np.add.reduceat(self.acting, self.starts, dtype=np.int64)
        self.hashes = np.add.reduceat(self.scan.hashes * self.acting, self.starts)
        self.scan.hashes = self.hashes[:0]
        self.kept = np.ones(len(self.starts), bool)

    def drop(self, episodes: Flags, reason: str, findings: Findings) -> None:
        findings.drop(self.sizes[episodes & self.kept].sum(), reason)
        self.kept &= ~episodes


def select(logs: list[Log], data: DataSettings, task: Task, findings: Findings) -> list[Selection]:
    cut = [_Episodes(log, data, task, findings) for log in logs]
    _find_copies(cut, data, findings)
    _apply_window([episodes for episodes in cut if episodes.log.windowed], data, findings)
    return [_usable_rows(episodes, data, findings) for episodes in cut]


def _find_copies(cut: list[_Episodes], data: DataSettings, findings: Findings) -> None:
    files = [episodes.log.file_numbers()[episodes.starts] for episodes in cut]
    offsets = np.cumsum([0] + [len(episodes.log.files) for episodes in cut])
    file = np.concatenate([own + offset for own, offset in zip(files, offsets, strict=False)])
    hashes = np.concatenate([episodes.hashes for episodes in cut])
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    original = first[which]
    labels = [each.label for episodes in cut for each in episodes.log.files]
    start = 0
    for episodes in cut:
        own = slice(start, start := start + len(episodes.starts))
        # Inside one file, or over a step or two, a deterministic system repeats itself.
        copies = (file[original[own]] != file[own]) & (episodes.lengths > 2)
        if not copies.any():
            continue
        source = labels[file[original[own][copies][0]]]
        text = f"{count(copies.sum(), 'episode')} duplicate those of another file ({source})."
        if data.duplicates == "drop":
            episodes.drop(copies, "a copy of an episode in another file", findings)
            text += " They count once, unless you set `data.duplicates: keep`."
        place = episodes.log.place(int(episodes.starts[copies][0]))
        findings.add("warning", "duplicate-episodes", text, place)


def _apply_window(cut: list[_Episodes], data: DataSettings, findings: Findings) -> None:
    reason = "before data.window"
    dated = [episodes for episodes in cut if episodes.log.header.dated]
    if data.window.days and dated:
        ended = [episodes.log.column("time")[episodes.last] for episodes in dated]
        oldest = np.fmax.reduce(np.concatenate(ended)) - data.window.days * 86400
        for episodes, times in zip(dated, ended, strict=True):
            episodes.drop(times <= oldest, reason, findings)
    if (room := data.window.episodes) is not None:
        for episodes in reversed(cut):
            episodes.drop(np.cumsum(episodes.kept[::-1])[::-1] > room, reason, findings)
            room -= int(episodes.kept.sum())


def _usable_rows(episodes: _Episodes, data: DataSettings, findings: Findings) -> Selection:
    log, found, ends = episodes.log, episodes.scan, episodes.ends
    wanted = np.repeat(episodes.kept, episodes.sizes)
    _report_faults(episodes, wanted, data, findings)
    bad = found.bad | (found.lost_next & ~ends.terminal)
    if data.bad_rows == "drop_episodes":
        spoilt = np.logical_or.reduceat(bad | log.flag("spoilt"), episodes.starts) & episodes.kept
        if spoilt.any():
            text = f"dropped {count(spoilt.sum(), 'episode')} with bad rows."
            findings.add("warning", "dropped-episodes", text, log.place())
        episodes.drop(spoilt, "in an episode with a bad row", findings)
        wanted = np.repeat(episodes.kept, episodes.sizes)
    steps = wanted & episodes.acting & ~bad
    follows = ~ends.last & ~np.append(found.blind[1:], True)
    stored = "next_observation" in log and ("mask" not in log or "next_mask" in log)
    used = steps & (follows | ends.terminal | stored)
    findings.drop(
        (wanted & bad & found.lost).sum(),
        LOST_IN_ROW if "tag" in log.header.roles else LOST_READING,
    )
    findings.drop((wanted & bad & ~found.lost).sum(), "a bad value")
    findings.drop(
        (wanted & ~episodes.acting & ~bad).sum(), "only an observation, with no action or reward"
    )
    findings.drop((steps & ~used).sum(), "no next observation")

    rewards = log.column("reward") if "reward" in log else np.zeros(len(log))
    rewards = np.where(episodes.acting & ~bad, rewards, 0.0)
    _report_lost_rewards(log, np.abs(rewards), steps, steps & ~used & ends.last, data, findings)
    kept = episodes.kept & (episodes.lengths > 0)
    return Selection(
        log=log,
        used=used,
        last=episodes.last | ~np.append(used[1:], False),
        terminal=ends.terminal,
        returns=np.add.reduceat(rewards, episodes.starts)[kept],
        kept_returns=np.add.reduceat(rewards * used, episodes.starts)[kept],
        lengths=episodes.lengths[kept],
    )


def _report_lost_rewards(
    log: Log, sizes: Array, steps: Flags, lost: Flags, data: DataSettings, findings: Findings
) -> None:
    """A last step that is no true end gives no transition, and may hold all that was earned."""
    share = sizes[lost].sum() / (sizes[steps].sum() or 1)
    if share <= max(0.5, 3 * lost.sum() / max(steps.sum(), 1)) or "reward" in log.computed:
        return
    text = f"{share:.0%} of the reward is on last steps that are no true ends and have no next "
    text += "observation, so it would be lost."
    undecided = data.ends == "auto" and not log.flagged().any()
    if undecided and log.header.unused:
        text += f" If one of {some(log.header.unused)} marks true ends, name it in "
        text += "data.columns.terminated."
    text += " `data.ends: all` makes every end a true one, and `data.ends: never` accepts the loss."
    level: Level = "error" if undecided else "warning"
    findings.add(level, "lost-rewards", text, log.place(int(np.argmax(sizes * lost))))


def _report_faults(
    episodes: _Episodes, wanted: Flags, data: DataSettings, findings: Findings
) -> None:
    for fault in episodes.scan.faults.values():
        rows, entries = (np.concatenate(values) for values in zip(*fault.blocks, strict=True))
        matters = wanted[rows]
        if fault.role == "next_observation":
            matters &= ~episodes.ends.terminal[rows]
        if not matters.any():
            continue
        others = int(matters.sum()) - 1
        text = fault.text + (f", as in {count(others, 'more row')}." if others else ".")
        place = episodes.log.place(int(rows[matters][0]), fault.role, int(entries[matters][0]))
        if fault.text == READING_LOST:
            findings.add("info", "lost-readings", text, place)
        else:
            findings.bad_rows(text, data, place)
