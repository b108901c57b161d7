"""The heartbeat, which tells the PLC that a connector has control, and other connectors too."""

import random
from collections import deque

from rlpipe.errors import InputError
from rlpipe.serving.opcua.session import Session

_LARGEST = 2**15 - 1
_LONGEST_STRIDE = 8
_REMEMBERED = 16


class SecondWriterError(InputError):
    """It ends the connector, which would else take over whenever the other hands back."""


class Heartbeat:
    def __init__(self) -> None:
        self.quiet_since: float | None = None
        """Since when nobody else has been seen to write it."""
        self._ours: deque[float] = deque(maxlen=_REMEMBERED)
        """More than the last, since a gateway may show a write only at its next poll."""
        self._watching = False

    def lost_from_sight(self) -> None:
        self._watching = False

    def watch(self, value: float | None, now: float) -> None:
        """Zero is nobody's: a restart sets it, and so does a PLC that clears each beat."""
        foreign = value and value not in self._ours
        if foreign and self._watching:
            raise SecondWriterError(
                "Another `rlpipe connect --write`, or some other client, writes "
                "service.opcua.heartbeat. Stop it first, or leave out --write to run as a shadow."
            )
        if foreign or self.quiet_since is None:
            self.quiet_since = now
            self._ours.append(value or 0)
        self._watching = value is not None

    async def beat(self, session: Session) -> None:
        largest = int(min(await session.largest("heartbeat"), _LARGEST))
        # By a random stride, or two connectors in step would each take the other's for its own.
        stride = random.randint(1, min(largest, _LONGEST_STRIDE))
        self._ours.append((int(self._ours[-1]) + stride) % (largest + 1))
        await session.write({"heartbeat": self._ours[-1]})
