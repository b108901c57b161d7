"""Where a log's episodes end, and which of those ends are true terminals."""

import numpy as np

from rlpipe.data.arrays import Flags, Indices
from rlpipe.errors import InputError
from rlpipe.ingest.checks.task import Task
from rlpipe.ingest.log import Log
from rlpipe.text import count


def starts_of(last: Flags) -> Indices:
    return np.concatenate([[0], np.flatnonzero(last[:-1]) + 1])


def every(length: int, last: Flags, counted: Flags) -> Flags:
    """The rows that complete each `length` counted rows of an episode, if more of them follow."""
    starts = starts_of(last)
    sizes = np.diff(starts, append=len(last))
    position: Indices = np.cumsum(counted, dtype=np.int64)
    position -= np.repeat(position[starts] - counted[starts], sizes)
    more = position < np.repeat(position[last], sizes)
    complete: Flags = counted & (position % length == 0) & more
    return complete


class EndFinder:
    def __init__(self, log: Log, task: Task) -> None:
        self.log, self.data, self.task = log, log.data, task
        self.env_limit = task.env.max_episode_steps if task.env else None
        self.limit = log.data.time_limit or log.header.time_limit or self.env_limit
        self.terminated, self.truncated, self.done = map(
            log.flag, ("terminated", "truncated", "done")
        )
        self.acting = ~log.flag("idle")
        self.delimited = "end" in log and not log.open_ended
        """The layout or an episode column gives the ends, so that flags only say their kind."""

    def find(self, jumps: Flags) -> tuple[Flags, Flags]:
        """The episodes' last rows, and the rows whose action led to a true end."""
        last = self.boundaries(jumps)
        starts, finals = starts_of(last), np.flatnonzero(last)
        lengths = np.add.reduceat(self.acting, starts, dtype=np.int64)
        # A closing row holds only the final observation: the step before it is the last.
        steps = finals - (~self.acting[finals] & (finals > starts))
        terminated, truncated, done = (
            flags[finals] | flags[steps] for flags in (self.terminated, self.truncated, self.done)
        )
        ended = self.true_ends(lengths, terminated, truncated, done, finals)
        limit = self.env_limit if self.task.env else self.limit
        if limit and (longer := lengths > limit).any():
            text = (
                f"{longer.sum():,} of {count(len(lengths), 'episode')} outlast the {limit:,}-step "
                f"limit of {self.task.env_label or 'the task'} (up to {lengths.max():,} steps), so "
                "the log's returns cannot be compared with the environment's."
            )
            text += " env.max_episode_steps sets another limit." if self.task.env else ""
            self.log.note("warning", "outlasts-limit", text)
        terminal = np.zeros(len(last), bool)
        terminal[steps[ended]] = True
        return last, terminal

    def boundaries(self, jumps: Flags) -> Flags:
        last: Flags = self.log.flag("end")
        last[-1] = True
        flagged = self.terminated | self.truncated | self.done
        before_last = np.append(last[1:], False) & ~last
        closes = before_last & ~np.append(self.acting[1:], True)
        if self.delimited:
            doubled = flagged & before_last & np.append(flagged[1:], False) & ~closes
            if doubled.any():
                text = (
                    f"the end flag is doubled in {count(doubled.sum(), 'episode')}: it is set on "
                    "the last two rows. Only the last counts."
                )
                self.log.note("warning", "doubled-terminals", text, int(doubled.argmax()))
            flagged &= ~doubled
            if (inside := flagged & ~last & ~closes).any():
                text = f"{count(inside.sum(), 'end flag')} lie inside an episode, and split it."
                self.log.note("warning", "flag-inside-episode", text, int(inside.argmax()))
        else:
            again = self.terminated[1:] & self.terminated[:-1]
            if 0 < again.sum() <= 0.6 * self.terminated.sum():
                text = (
                    f"{count(again.sum(), 'terminal flag')} directly follow another, which gives "
                    "episodes of one step. If the flag is doubled, clear the first of each pair."
                )
                self.log.note("warning", "doubled-terminals", text, int(again.argmax()))
        last |= flagged & ~(np.append(~self.acting[1:], False) & before_last)
        marks_cutoffs = self.delimited or self.truncated.any()
        if (unmarked := jumps & ~last).any():
            text = (
                f"in {count(unmarked.sum(), 'row')} the next observation is not the following "
                "row's observation, and no end is marked. "
            )
            outcome = "The stored one is used." if self.delimited else "Episodes end there."
            self.log.note("warning", "jumps", text + outcome, int(unmarked.argmax()))
            if not self.delimited:
                last |= unmarked
        if self.limit and not marks_cutoffs and "next_observation" not in self.log:
            cuts = every(self.limit, last, self.acting)
            if cuts.any() and ("time" not in self.log or self.data.time_limit):
                text = (
                    f"no time-outs are marked, so episodes are cut every {self.limit:,} steps. "
                    "data.time_limit sets another length."
                )
                self.log.note("warning", "unmarked-timeouts", text)
                last |= cuts
        if last.sum() == 1 and not (self.delimited or flagged.any() or self.data.episode_length):
            text = (
                "nothing marks an episode's end, so it is read as one episode. data.time_limit "
                "cuts it where the system was reset, and data.episode_length where it ran on."
            )
            self.log.note("warning", "no-ends", text)
        return last

    def true_ends(
        self, lengths: Indices, terminated: Flags, truncated: Flags, done: Flags, finals: Indices
    ) -> Flags:
        explicit = "terminated" in self.log
        flagged: Flags = terminated if explicit else done & ~truncated
        match "logged" if self.log.header.checked else self.data.ends:
            case "logged":
                return flagged
            case "all":
                return ~truncated
            case "never":
                return np.zeros_like(flagged)
            case "short" if self.limit is None:
                raise InputError("`data.ends: short` needs an environment or data.time_limit.")
            case "short":
                return (lengths < (self.limit or 0)) & ~truncated
        if not explicit and "done" not in self.log:
            self.explain_missing_flags(lengths, truncated)
            return flagged
        if not self.task.can_terminate and self.data.terminal is None:
            reason = f"{self.task.env_label} never terminates"
            self.overrule(flagged, finals, reason)
            return np.zeros_like(flagged)
        if explicit and truncated.any() and not (truncated & terminated).any():
            return flagged
        return flagged & ~self.time_limits(lengths, flagged, truncated, finals)

    def time_limits(
        self, lengths: Indices, flagged: Flags, truncated: Flags, finals: Indices
    ) -> Flags:
        """Flagged ends that are really time limits."""
        explicit = "terminated" in self.log
        longest: Flags = lengths == lengths.max()
        none = np.zeros_like(flagged)
        if self.limit and lengths.max() <= self.limit and (lengths == self.limit).any():
            full: Flags = lengths == self.limit
            # A flag of its own is believed, unless it is set whenever the limit is reached.
            if explicit and (not flagged[full].all() or (truncated.any() and full.sum() < 3)):
                return none
            self.overrule(flagged & full, finals, f"it comes at the limit, step {self.limit:,}")
            return full
        suspicious = longest.sum() >= max(2, 0.1 * len(lengths)) and lengths.max() > 1
        if suspicious and flagged[longest].all():
            # A log without rewards knows no task, so its flags only mark where recordings stop.
            recordings = "reward" in self.log.computed and longest.all() and not self.data.terminal
            if recordings or not explicit:
                reason = f"it always comes at step {lengths.max():,}, and no episode is longer"
                self.overrule(longest, finals, reason)
                return longest
            text = (
                f"{count(longest.sum(), 'terminal')} come at step {lengths.max():,}, and no "
                "episode is longer. They are kept as true ends; if they are time limits, set "
                f"`data.time_limit: {lengths.max()}`."
            )
            self.log.note("warning", "timeouts-as-terminals", text, int(finals[longest][0]))
        elif not explicit and flagged.any():
            text = (
                "one flag marks ends of both kinds, and all are read as true ends. "
                "data.time_limit or `data.ends: never` says otherwise."
            )
            self.log.note("info" if self.limit else "warning", "merged-flag", text)
        return none

    def overrule(self, episodes: Flags, finals: Indices, reason: str) -> None:
        if episodes.any():
            text = (
                f"the terminal flag of {count(episodes.sum(), 'episode')} is read as a time limit, "
                f"since {reason}. `data.ends: logged` keeps the flags."
            )
            self.log.note("warning", "timeouts-as-terminals", text, int(finals[episodes][0]))

    def explain_missing_flags(self, lengths: Indices, truncated: Flags) -> None:
        short = int(((lengths < (self.limit or lengths.max())) & ~truncated).sum())
        text = "no flag marks true ends, so every end is read as a cut-off."
        doubt = short > 0 and self.task.can_terminate and "time" not in self.log
        if doubt:
            text += (
                f" {short:,} of {count(len(lengths), 'episode')} stop early: if those are true "
                "ends, set `data.ends: short`."
            )
        self.log.note("warning" if doubt else "info", "no-terminal-flag", text)
