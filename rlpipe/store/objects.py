"""Small named objects, transactions on them, and locks: the same on every backend."""

import logging
import random
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from posixpath import basename

from rlpipe.store.artifact import is_relative_key
from rlpipe.store.backend import Backend, Entry, Hold
from rlpipe.store.documents import AnyDocument, DamagedError, Document, decode, encode

logger = logging.getLogger(__name__)

ASIDE = "_aside"
_LAYOUT = "_store.json"
_holds: ContextVar[tuple[Hold, ...]] = ContextVar("holds", default=())


class _Layout(Document):
    """Its format is that of the store as a whole: where things lie and how locks are taken."""


def unique_name() -> str:
    """A name that sorts by time."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}{uuid.uuid4().hex[:3]}"


def pauses() -> Iterator[float]:
    """Seconds between the tries of somebody who waits: short at first, and never in step."""
    jitter = random.Random()  # not the global stream, which a user's environment may have seeded
    longest = 0.02
    while True:
        yield jitter.uniform(longest / 2, longest)
        longest = min(2 * longest, 1.0)


class Objects:
    """Keys are relative POSIX paths. A pipeline's own objects lie under `<name>/`."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._prepared = False
        self._has_layout = False
        # A damaged one held nothing but its version, and the first write replaces it.
        with suppress(DamagedError):
            self._has_layout = self.load(_LAYOUT, _Layout) is not None

    def describe(self, key: str) -> str:
        """The key as a path or URL, for messages."""
        return self.backend.describe(key)

    def read(self, key: str) -> bytes | None:
        stored = self.backend.read(_checked(key))
        return stored.content if stored else None

    def write(self, key: str, content: bytes) -> None:
        """Replace the object: a reader sees the old content or the new, never a part."""
        self._before_writing()
        self.backend.write(_checked(key), content)

    def delete(self, key: str) -> None:
        self._before_writing()
        self.backend.delete(_checked(key))

    def clear(self, prefix: str) -> None:
        """Delete everything below the folder `prefix`."""
        self._before_writing()
        self.backend.clear(_checked(prefix))

    def keys(self, prefix: str) -> list[str]:
        """Every key below the folder `prefix`, sorted."""
        entries = self.backend.entries(_checked(prefix.rstrip("/")))
        # A hidden file is an unfinished write, or a file manager's.
        return [entry.key for entry in entries if not basename(entry.key).startswith(".")]

    def grouped(self, prefix: str, depth: int) -> dict[str, list[Entry]]:
        """What lies below `prefix`, by the folder that the first `depth` parts of its key name."""
        groups = defaultdict(list)
        for entry in self.backend.entries(prefix):
            if len(parts := entry.key.split("/")) > depth:
                groups["/".join(parts[:depth])].append(entry)
        return groups

    def pipelines(self) -> list[str]:
        """The names that have objects of their own."""
        return [name for name in self.backend.folders() if name[0].isalnum()]

    def local(self, key: str, sha256: str | None = None) -> Path:
        """The object as a file on this machine. `DamagedError` if it is absent or differs."""
        return self.backend.local(_checked(key), sha256)

    def set_aside(self, key: str, parts: Sequence[str] = ()) -> str:
        """Move an object, a folder or some parts of a folder out of use, and say where to."""
        self._before_writing()
        target = f"{ASIDE}/{unique_name()}/{_checked(key)}"
        for suffix in [f"/{part}" for part in parts] or [""]:
            self.backend.move(key + suffix, target + suffix)
        return self.describe(target)

    def load(self, key: str, model: type[AnyDocument]) -> AnyDocument | None:
        content = self.read(key)
        return None if content is None else decode(model, content, self.describe(key))

    def recall(self, key: str, model: type[AnyDocument], without_it: str) -> AnyDocument:
        """For what can be done without: an empty one, where it is absent or damaged."""
        try:
            return self.load(key, model) or model()
        except DamagedError as error:
            logger.warning("%s %s", error, without_it)
            return model()

    def save(self, key: str, document: Document) -> None:
        self.write(key, encode(document))

    def update(
        self,
        key: str,
        model: type[AnyDocument],
        change: Callable[[AnyDocument | None], AnyDocument | None],
    ) -> AnyDocument | None:
        """Change a document without losing anybody else's change, and return the outcome.

        `change` returns None to leave it as it is, and is called again if another writer was first.
        """
        pause = pauses()
        while True:
            stored = self.backend.read(_checked(key))
            current = decode(model, stored.content, self.describe(key)) if stored else None
            if (changed := change(current)) is None:
                return current
            self._before_writing()
            if self.backend.swap(key, encode(changed), stored.tag if stored else None):
                return changed
            time.sleep(next(pause))

    @contextmanager
    def lock(self, name: str, waiting: str | None = None) -> Iterator[Hold]:
        """Be the only holder of `name` among all processes that use the store.

        A lease can be lost. Every write made inside the block then fails.
        """
        self._before_writing()
        pause = pauses()
        while (hold := self.backend.try_lock(name)) is None:
            if waiting:
                logger.info("%s", waiting)
                waiting = None
            time.sleep(next(pause))
        with _holding(hold):
            yield hold

    @contextmanager
    def try_lock(self, name: str) -> Iterator[bool]:
        """Like `lock`, but yields False at once if somebody else holds it."""
        self._before_writing()
        if (hold := self.backend.try_lock(name)) is None:
            yield False
            return
        with _holding(hold):
            yield True

    def _before_writing(self) -> None:
        if not self._prepared:
            self.backend.prepare()
            if not self._has_layout:
                self.backend.write(_LAYOUT, encode(_Layout()))
            self._prepared = True
        for hold in _holds.get():
            hold.confirm()


@contextmanager
def _holding(hold: Hold) -> Iterator[None]:
    token = _holds.set((*_holds.get(), hold))
    try:
        yield
    finally:
        _holds.reset(token)
        hold.release()


def _checked(key: str) -> str:
    if not is_relative_key(key):
        raise DamagedError(f"{key!r} does not name something inside the store.")
    return key
