"""The hand-backs that stand until a person ends them, kept where a restart finds them."""

import logging
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import BaseModel, Field

from rlpipe.config.control import ControlPipeline
from rlpipe.data.service_log import HANDED_BACK_SINCE
from rlpipe.errors import StoreError
from rlpipe.serving.step_log import log_folder
from rlpipe.store import disk
from rlpipe.store.documents import DamagedError, Document, decode, digest_of, encode
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)


class HandBack(BaseModel):
    unit: str | None
    """None for every unit."""
    cause: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))

    def __str__(self) -> str:
        return f"{'Every unit' if self.unit is None else f'Unit {self.unit!r}'}: {self.reason}"

    @property
    def reason(self) -> str:
        return (
            f"{HANDED_BACK_SINCE} {self.at:%Y-%m-%d %H:%M} UTC: {self.cause} `rlpipe release` "
            "gives control back to the champion."
        )


class _Standing(Document):
    release: str = ""
    """Each release changes it, which also ends what a service could keep only on its own disk."""
    hand_backs: list[HandBack] = []


class HandBacks:
    def __init__(self, settings: ControlPipeline, store: Store) -> None:
        self._store, self._key = store, f"{settings.name}/hand-backs.json"
        folder = log_folder(settings) or disk.cache_folder() / digest_of(store.describe(self._key))
        self._spare = folder / ".hand-backs.json"
        """For a service that may only read the store."""
        self._release: str | None = None
        self._by_unit: dict[str | None, HandBack] = {}
        self._unsaved = False
        self._changing, self._syncing = threading.Lock(), threading.Lock()
        self._writer = ThreadPoolExecutor(1, "hand-backs")

    @property
    def standing(self) -> list[HandBack]:
        return list(self._by_unit.values())

    def of(self, unit: str | None) -> HandBack | None:
        return self._by_unit.get(unit) or self._by_unit.get(None)

    def add(self, unit: str | None, cause: str) -> None:
        """It holds at once, and is saved from a thread, so that no other unit waits for a disk."""
        with self._changing:
            self._by_unit[unit] = added = HandBack(unit=unit, cause=cause)
        logger.warning("%s", added)
        self._writer.submit(self._save)

    def refresh(self) -> None:
        """Take over what other services and `rlpipe release` have stored."""
        with self._syncing:
            stored = self._store.load(self._key, _Standing) or _Standing()
            if self._release is None and self._spare.is_file():
                spare = decode(_Standing, self._spare.read_bytes(), str(self._spare))
                stored.hand_backs += spare.hand_backs * (spare.release == stored.release)
            with self._changing:
                own = self._by_unit if stored.release == self._release else {}
                if self._by_unit and not own:
                    logger.info("Released: the champion has control again.")
                self._by_unit = {each.unit: each for each in stored.hand_backs} | own
                self._release = stored.release
        if self._unsaved:
            self._save()

    def release(self) -> list[HandBack]:
        """End them all, and say which there were."""
        with suppress(DamagedError):
            self.refresh()
        self._store.save(self._key, _Standing(release=uuid.uuid4().hex))
        with suppress(OSError):
            self._spare.unlink()
        return self.standing

    def _save(self) -> None:
        def joined(stored: _Standing | None) -> _Standing | None:
            stored = stored or _Standing()
            known = {each.unit for each in stored.hand_backs}
            new = [each for each in own.hand_backs if each.unit not in known]
            stored.hand_backs += new
            return stored if new and stored.release == own.release else None

        with self._syncing:
            own = _Standing(release=self._release or "", hand_backs=self.standing)
            try:
                try:
                    self._store.update(self._key, _Standing, joined)
                except StoreError:
                    disk.write_whole(self._spare, encode(own))
                self._unsaved = False
            except OSError as error:
                if not self._unsaved:
                    logger.warning("A restart would end the hand-back, which is unsaved: %s", error)
                self._unsaved = True
