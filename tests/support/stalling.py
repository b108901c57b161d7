"""A simulator that stalls on one worker, so that a test can kill it at a known point."""

import os
import time
from pathlib import Path

from support.toy import Line

CHECKPOINT_SECONDS = 1


class Stalling(Line):
    """If STALL names a file, it lets a checkpoint fall due, and later makes the file and hangs."""

    def step(self, action):
        if sign := os.environ.get("STALL"):
            if self.steps == 20:
                time.sleep(2 * CHECKPOINT_SECONDS)
            elif self.steps == 60:
                Path(sign).touch()
                time.sleep(3600)
        return super().step(action)


class Waiting(Line):
    """At its third step it makes the file `sign`, and stays there for as long as that exists."""

    def __init__(self, sign):
        super().__init__()
        self.sign = Path(sign)

    def step(self, action):
        if self.steps == 2 and not (done := self.sign.with_suffix(".once")).exists():
            done.touch()
            self.sign.touch()
            while self.sign.exists():
                time.sleep(0.1)
        return super().step(action)
