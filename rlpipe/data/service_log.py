"""The layout of the service's log, which the service writes and ingest reads."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rlpipe.store.disk import is_locked

SUFFIX = ".service.csv"
TIME, UNIT, EPISODE, STEP = "service.time", "service.unit", "service.episode", "service.step"
MODE, VERSION, POLICY = "service.mode", "service.version", "service.policy"
STATUS, REASON = "service.status", "service.reason"
REWARD, TERMINATED = "service.last_reward", "service.terminated"
ABOUT = (TIME, UNIT, EPISODE, STEP, MODE, VERSION, POLICY, STATUS, REASON, REWARD, TERMINATED)
PROPOSED, POSITION = "proposed.", "position."

TEST_STEP, BLOCK = "probe.", "trial.block"
"""Further columns: in a probe the test step in force on each action, and in a trial its block."""
EXPERIMENT_FILES = (f"*.probe{SUFFIX}*", f"*.trial{SUFFIX}*")

CONTROL, SHADOW, HANDED_BACK = "control", "shadow", "handed back"
"""Who acted: the policy, the plant's own controller, or that one in place of the policy."""
PROBE = "probe"
"""The service applied the action, as part of a probe."""
NOT_APPLIED = "the plant was not seen to apply the action that was written"
HANDED_BACK_SINCE = "Handed back since"
"""How the reason begins while a person has yet to give control back."""


@dataclass(frozen=True)
class Tags:
    readings: tuple[str, ...]
    actions: tuple[str, ...]
    """Their columns hold what was applied."""
    others: tuple[str, ...] = ()
    """Logged, but not seen by the policy."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.readings, *self.actions, *self.others)

    @cached_property
    def in_probe(self) -> "Tags":
        return replace(self, others=(*self.others, *(TEST_STEP + name for name in self.actions)))

    @cached_property
    def in_trial(self) -> "Tags":
        return replace(self, others=(*self.others, BLOCK))

    @property
    def suffix(self) -> str:
        """Of a file with these columns."""
        probes = TEST_STEP + self.actions[0] in self.others
        return ".probe" * probes + ".trial" * (BLOCK in self.others) + SUFFIX

    @property
    def header(self) -> list[str]:
        twins = [prefix + name for prefix in (PROPOSED, POSITION) for name in self.actions]
        return [*ABOUT, *self.readings, *self.actions, *twins, *self.others]

    @classmethod
    def of(cls, header: list[str]) -> "Tags":
        tags = header[len(ABOUT) :]
        first = next(n for n, name in enumerate(tags) if name.startswith(PROPOSED))
        size = sum(name.startswith(PROPOSED) for name in tags)
        parts = tags[: first - size], tags[first - size : first], tags[first + 2 * size :]
        return cls(*map(tuple, parts))


def being_written(path: Path) -> bool:
    """Whether it is the log of a running service, which holds a lock on it."""
    with suppress(OSError):
        return path.name.endswith(SUFFIX) and is_locked(path)
    return False
