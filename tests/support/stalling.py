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
