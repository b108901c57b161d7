"""Which rows become transitions: the window, copies of episodes, and bad rows."""

from dataclasses import dataclass

import numpy as np

from rlpipe.config.data import DataSettings
from rlpipe.data.arrays import Array, Flags, Indices
from rlpipe.ingest.checks.ends import EndFinder, every, starts_of
from rlpipe.ingest.checks.scan import READING_LOST, Scan
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.findings import Level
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

    def __init__(self, log: Log, task: Task) -> None:
        self.log = log
        self.scan = Scan(log, task)
        self.ends, self.terminal = EndFinder(log, task).find(self.scan.jumps)
        self.acting = ~log.flag("idle")
        self.last = self.ends
        """The ends, and the cuts of `data.episode_length`."""
        if length := log.data.episode_length:
            self.last = self.last | every(length, self.last, self.acting)
        self.starts = starts_of(self.last)
        self.sizes = np.diff(self.starts, append=len(log))
        self.lengths = np.add.reduceat(self.acting, self.starts, dtype=np.int64)
        self.hashes = np.add.reduceat(self.scan.hashes * self.acting, self.starts)
        self.scan.hashes = self.hashes[:0]
        self.kept = np.ones(len(self.starts), bool)

    def drop(self, episodes: Flags, reason: str) -> None:
        self.log.findings.drop(self.sizes[episodes & self.kept].sum(), reason)
        self.kept &= ~episodes


def select(logs: list[Log], data: DataSettings, task: Task) -> list[Selection]:
    cut = [_Episodes(log, task) for log in logs]
    _find_copies(cut, data)
    _apply_window([episodes for episodes in cut if episodes.log.windowed], data)
    return [_usable_rows(episodes) for episodes in cut]


def _find_copies(cut: list[_Episodes], data: DataSettings) -> None:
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
            episodes.drop(copies, "a copy of an episode in another file")
            text += " They count once, unless you set `data.duplicates: keep`."
        episodes.log.note("warning", "duplicate-episodes", text, int(episodes.starts[copies][0]))


def _apply_window(cut: list[_Episodes], data: DataSettings) -> None:
    reason = "before data.window"
    dated = [episodes for episodes in cut if episodes.log.header.dated]
    if data.window.days and dated:
        ended = [episodes.log.column("time")[episodes.last] for episodes in dated]
        oldest = np.fmax.reduce(np.concatenate(ended)) - data.window.days * 86400
        for episodes, times in zip(dated, ended, strict=True):
            episodes.drop(times <= oldest, reason)
    if (room := data.window.episodes) is not None:
        for episodes in reversed(cut):
            episodes.drop(np.cumsum(episodes.kept[::-1])[::-1] > room, reason)
            room -= int(episodes.kept.sum())


def _usable_rows(episodes: _Episodes) -> Selection:
    log, found, ends, terminal = episodes.log, episodes.scan, episodes.ends, episodes.terminal
    wanted = np.repeat(episodes.kept, episodes.sizes)
    _report_faults(episodes, wanted)
    bad = found.bad | (found.lost_next & ~terminal)
    if log.data.bad_rows == "drop_episodes":
        spoilt = np.logical_or.reduceat(bad | log.flag("spoilt"), episodes.starts) & episodes.kept
        if spoilt.any():
            text = f"dropped {count(spoilt.sum(), 'episode')} with bad rows."
            log.note("warning", "dropped-episodes", text)
        episodes.drop(spoilt, "in an episode with a bad row")
        wanted = np.repeat(episodes.kept, episodes.sizes)
    steps = wanted & episodes.acting & ~bad
    follows = ~ends & ~np.append(found.blind[1:], True)
    stored = "next_observation" in log and ("mask" not in log or "next_mask" in log)
    used = steps & (follows | terminal | stored)
    dropped = {
        LOST_IN_ROW if "tag" in log.header.roles else LOST_READING: wanted & bad & found.lost,
        "a bad value": wanted & bad & ~found.lost,
        "only an observation, with no action or reward": wanted & ~episodes.acting & ~bad,
        "no next observation": steps & ~used,
    }
    for reason, rows in dropped.items():
        log.findings.drop(rows.sum(), reason)

    rewards = log.column("reward") if "reward" in log else np.zeros(len(log))
    rewards = np.where(episodes.acting & ~bad, rewards, 0.0)
    _report_lost_rewards(log, np.abs(rewards), steps, steps & ~used & ends)
    kept = episodes.kept & (episodes.lengths > 0)
    return Selection(
        log=log,
        used=used,
        last=episodes.last | ~np.append(used[1:], False),
        terminal=terminal,
        returns=np.add.reduceat(rewards, episodes.starts)[kept],
        kept_returns=np.add.reduceat(rewards * used, episodes.starts)[kept],
        lengths=episodes.lengths[kept],
    )


def _report_lost_rewards(log: Log, sizes: Array, steps: Flags, lost: Flags) -> None:
    """A last step that is no true end gives no transition, and may hold all that was earned."""
    share = sizes[lost].sum() / (sizes[steps].sum() or 1)
    if share <= max(0.5, 3 * lost.sum() / max(steps.sum(), 1)) or "reward" in log.computed:
        return
    text = f"{share:.0%} of the reward is on last steps that are no true ends and have no next "
    text += "observation, so it would be lost."
    undecided = log.data.ends == "auto" and not log.flagged().any()
    if undecided and log.header.unused:
        text += f" If one of {some(log.header.unused)} marks true ends, name it in "
        text += "data.columns.terminated."
    text += " `data.ends: all` makes every end a true one, and `data.ends: never` accepts the loss."
    level: Level = "error" if undecided else "warning"
    log.note(level, "lost-rewards", text, int(np.argmax(sizes * lost)))


def _report_faults(episodes: _Episodes, wanted: Flags) -> None:
    for (role, fault), blocks in episodes.scan.faults.items():
        rows, entries = map(np.concatenate, zip(*blocks, strict=True))
        matters = wanted[rows]
        if role == "next_observation":
            matters &= ~episodes.terminal[rows]
        if not matters.any():
            continue
        others = int(matters.sum()) - 1
        text = fault + (f", as in {count(others, 'more row')}." if others else ".")
        where = int(rows[matters][0]), role, int(entries[matters][0])
        if fault == READING_LOST:
            episodes.log.note("info", "lost-readings", text, *where)
        else:
            episodes.log.note_bad_rows(text, *where)
