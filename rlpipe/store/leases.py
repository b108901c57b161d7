"""Locks for a store that has none: objects that their holder keeps rewriting.

The server's clock alone says when one has expired, so the machines' clocks need not agree.
"""

import logging
import math
import os
import threading
import uuid
from contextlib import suppress
from typing import Protocol

from rlpipe.errors import InputError, StoreError
from rlpipe.store.backend import Stored
from rlpipe.store.documents import DamagedError, Document, decode, encode

logger = logging.getLogger(__name__)

_DEFAULT_SECONDS = 60.0
_CLOCK_TICK = 1  # the server gives its times in whole seconds


class Bucket(Protocol):
    def describe(self, key: str) -> str: ...
    def read_with_age(self, key: str) -> tuple[Stored, float] | None: ...
    def put_if(self, key: str, content: bytes, tag: str | None) -> str | None: ...
    def delete(self, key: str) -> None: ...


class _Terms(Document):
    holder: str
    seconds: float
    renewals: int = 0
    """Makes each version's content, and so its tag, differ."""


def lease_seconds() -> float:
    text = os.environ.get("RLPIPE_LEASE_SECONDS") or _DEFAULT_SECONDS
    with suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    raise InputError(f"RLPIPE_LEASE_SECONDS should be a number of at least 1, not {text!r}.")


def _terms(bucket: Bucket, key: str, stored: Stored) -> _Terms:
    try:
        return decode(_Terms, stored.content, bucket.describe(key))
    except DamagedError:
        return _Terms(holder="", seconds=lease_seconds())


def _in_force(bucket: Bucket, key: str, stored: Stored, age: float) -> bool:
    return age < _terms(bucket, key, stored).seconds + _CLOCK_TICK


def is_leased(bucket: Bucket, key: str) -> bool:
    found = bucket.read_with_age(key)
    return found is not None and _in_force(bucket, key, *found)


def try_lease(bucket: Bucket, key: str) -> "Lease | None":
    found = bucket.read_with_age(key)
    if found and _in_force(bucket, key, *found):
        return None
    terms = _Terms(holder=uuid.uuid4().hex, seconds=lease_seconds())
    tag = bucket.put_if(key, encode(terms), found[0].tag if found else None)
    return None if tag is None else Lease(bucket, key, terms, tag)


class Lease:
    def __init__(self, bucket: Bucket, key: str, terms: _Terms, tag: str) -> None:
        self._bucket, self._key, self._terms, self._tag = bucket, key, terms, tag
        self._lost = False
        self._turn = threading.Lock()
        self._released = threading.Event()
        threading.Thread(target=self._keep_renewing, name="rlpipe-lease", daemon=True).start()

    def confirm(self) -> None:
        with self._turn:
            if not self._released.is_set() and not self._renew():
                raise StoreError(
                    f"This run was out of touch with the store for over {self._terms.seconds:g} "
                    "seconds and another took over its work, so it stores nothing more. "
                    "Run it again."
                )

    def release(self) -> None:
        # If the store cannot be reached, the lease runs out by itself.
        with self._turn, suppress(StoreError):
            self._released.set()
            if self._renew():
                self._bucket.delete(self._key)

    def _renew(self) -> bool:
        while not self._lost:
            self._terms.renewals += 1
            if tag := self._bucket.put_if(self._key, encode(self._terms), self._tag):
                self._tag = tag
                return True
            # An earlier renewal may have gone through although its answer never came.
            found = self._bucket.read_with_age(self._key)
            if found and _terms(self._bucket, self._key, found[0]).holder == self._terms.holder:
                self._tag = found[0].tag
            else:
                self._lost = True
        return False

    def _keep_renewing(self) -> None:
        while not self._lost and not self._released.wait(self._terms.seconds / 4):
            with self._turn:
                try:
                    if not self._released.is_set():
                        self._renew()
                except StoreError as error:
                    logger.debug("A lease was not renewed: %s", error)
