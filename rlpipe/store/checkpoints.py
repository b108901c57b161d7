"""The checkpoints of a stage that has not finished."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Saved:
    step: int
    state: bytes
    frames: list[bytes]
    """Every non-empty chunk of frames saved up to this checkpoint, oldest first."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, step: int, state: bytes, frames: bytes = b"") -> None:
        """Keep the trainer's `state`, and the `frames` collected since the last save."""
        self._folder.mkdir(parents=True, exist_ok=True)
        if frames:
            (self._folder / f"{step:012d}.frames").write_bytes(frames)
        (self._folder / f"{step:012d}.state").write_bytes(state)

    def latest(self) -> Saved | None:
        """The newest checkpoint that is whole."""
        states = sorted(self._folder.glob("*.state"))
        if not states:
            return None
        step = int(states[-1].stem)
        chunks = [path for path in sorted(self._folder.glob("*.frames")) if int(path.stem) <= step]
        return Saved(step, states[-1].read_bytes(), [path.read_bytes() for path in chunks])
