"""The checkpoints of a stage that has not finished.

Each file is one line of JSON and then its payload. A state names the newest chunk of frames and a
chunk names the one before it, so a save writes only what is new.
"""

import hashlib
import logging
from dataclasses import dataclass

from rlpipe.store.documents import DamagedError, Document, decode, encode
from rlpipe.store.objects import Objects

logger = logging.getLogger(__name__)

STATES_KEPT = 3


@dataclass(frozen=True)
class Saved:
    step: int
    state: bytes
    frames: list[bytes]
    """Every non-empty chunk of frames saved up to this checkpoint, oldest first."""


class _Header(Document):
    step: int
    serial: int
    """Counts the saves, since one step may be saved twice."""
    payload: str
    """The SHA-256 of what follows this line."""
    frames: str | None
    """The name of the chunk that comes before this file."""


class Checkpoints:
    def __init__(self, store: Objects, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self._states: list[str] | None = None
        self._serial = 0
        self._newest_chunk: str | None = None

    def save(self, step: int, state: bytes, frames: bytes = b"") -> None:
        """Keep the trainer's `state`, and the `frames` collected since the last save."""
        if self._states is None:
            self.latest()
        states = self._states or []
        self._serial += 1
        chunk = self._newest_chunk
        if frames:
            chunk = self._write("frames", step, frames, chunk)
        states.append(self._write("states", step, state, chunk))
        self._states, self._newest_chunk = states, chunk
        while len(states) > STATES_KEPT:
            self._store.delete(f"{self._prefix}/{states.pop(0)}")

    def latest(self) -> Saved | None:
        """The newest checkpoint that is whole. Later saves follow on from it."""
        states = self._names("states")
        saved, damaged = None, []
        chain: list[str] = []
        while states and saved is None:
            try:
                saved, chain = self._load(states[-1])
            except DamagedError as error:
                damaged.append(states.pop())
                logger.warning("%s Looking for an earlier checkpoint.", error)
        if damaged and saved is None:
            logger.warning("No checkpoint is whole, so the stage starts again.")
        unused = sorted(set(self._names("frames")) - set(chain))
        if damaged or unused:
            where = self._store.set_aside(self._prefix, damaged + unused)
            if unused:
                logger.warning("Frames that no whole checkpoint covers are set aside in %s.", where)
        self._states, self._newest_chunk = states, chain[-1] if chain else None
        return saved

    def _names(self, kind: str) -> list[str]:
        keys = self._store.keys(f"{self._prefix}/{kind}")
        return [key.removeprefix(f"{self._prefix}/") for key in keys]

    def _load(self, name: str) -> tuple[Saved, list[str]]:
        header, state = self._read(name)
        chain, chunks, link = [], [], header
        while link.frames is not None:
            chain.append(link.frames)
            link, chunk = self._read(link.frames)
            chunks.append(chunk)
        self._serial = header.serial
        return Saved(header.step, state, chunks[::-1]), chain[::-1]

    def _write(self, kind: str, step: int, payload: bytes, chunk: str | None) -> str:
        digest = hashlib.sha256(payload).hexdigest()
        header = _Header(step=step, serial=self._serial, payload=digest, frames=chunk)
        line = encode(header, indent=None)
        name = f"{kind}/{self._serial:010d}-{_fingerprint(line)}"
        self._store.write(f"{self._prefix}/{name}", line + payload)
        return name

    def _read(self, name: str) -> tuple[_Header, bytes]:
        key = f"{self._prefix}/{name}"
        where = self._store.describe(key)
        if (content := self._store.read(key)) is None:
            raise DamagedError(f"{where} is missing.")
        line, end, payload = content.partition(b"\n")
        header = decode(_Header, line, where)
        named_rightly = name.endswith(_fingerprint(line + end))
        if not named_rightly or hashlib.sha256(payload).hexdigest() != header.payload:
            raise DamagedError(f"{where} is damaged: it does not match its checksum.")
        return header, payload


def _fingerprint(line: bytes) -> str:
    # In the name, so that neither a stale writer nor a mixed-up copy can stand in for a file.
    return hashlib.sha256(line).hexdigest()[:16]
