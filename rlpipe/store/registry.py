"""A pipeline's champion, its earlier versions and its history.

A change takes effect when `registry.json` is replaced. The files that it names are written
before that, and `champion.json` after it, so that the next command can finish what a crash cut off.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from rlpipe.errors import InputError, StoreError
from rlpipe.store.documents import DamagedError, encode
from rlpipe.store.registry_records import Entry, Ledger, Version
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)

CHAMPION_FORMAT = 1
_COPIES = "_registries"


@dataclass(frozen=True)
class Promoted:
    record: Version
    policy: Path
    """Its checkpoint, checked, on this machine."""

    @property
    def number(self) -> int:
        return self.record.number


class Registry:
    def __init__(
        self, store: Store, name: str, export: Callable[[Path], bytes] | None = None
    ) -> None:
        """With `export`, no version becomes the champion before its ONNX file is stored."""
        self.store, self.name, self._export = store, name, export
        self._key = f"{name}/registry.json"
        self._champion_key = f"{name}/champion.json"
        # Outside the pipeline's folder, so that it also tells when the whole folder is lost.
        self._copy_key = f"{_COPIES}/{name}.json"

    @property
    def location(self) -> str:
        return self.store.describe(self.name)

    def read(self) -> Ledger:
        """Empty if nothing was ever recorded. A lost or damaged registry raises."""
        try:
            if ledger := self.store.load(self._key, Ledger):
                return ledger
            if not self._left_traces():
                return Ledger()
            if ledger := self.store.load(self._key, Ledger):  # Another run has just created it.
                return ledger
            raise DamagedError(f"{self.store.describe(self._key)} is missing.")
        except DamagedError as error:
            copy = self.store.describe(self._copy_key)
            raise DamagedError(
                f"{error} Without its registry, {self.name!r} can promote nothing. Restore it from "
                f"its copy, {copy}, or from a backup. To start again with no champion, remove "
                f"that copy and {self.location}."
            ) from None

    def champion(self) -> Promoted | None:
        record = self.read().reigning
        return None if record is None else Promoted(record, self.policy(record))

    def version(self, number: int | None = None) -> Promoted:
        """That version, or the champion."""
        record = self._existing(self.read(), number)
        return Promoted(record, self.policy(record))

    def location_of(self, version: Version) -> str:
        return self.store.describe(self._key_of(version, "policy"))

    def policy(self, version: Version) -> Path:
        """A version's checkpoint. A damaged one is replaced from its artifact, if that is whole."""
        key = self._key_of(version, "policy")
        try:
            return self.store.local(key, version.weights)
        except DamagedError as error:
            problem = str(error)
        if self.store.read(key) is not None:
            problem += f" It is set aside in {self.store.set_aside(key)}."
        origin = self.store.get(version.origin) if version.origin else None
        for name, content in origin.manifest.files.items() if origin else ():
            if origin and content == version.weights:
                self.store.write(key, (origin.path / name).read_bytes())
                logger.warning(
                    "%s Version %d is restored from its origin.", problem, version.number
                )
                return self.store.local(key, version.weights)
        raise DamagedError(
            f"{problem} Version {version.number} of {self.name!r} cannot be rebuilt. Restore the "
            "file from a backup, or choose another version with `rlpipe rollback`."
        )

    def change(self, edit: Callable[[Ledger], None], checkpoint: Path | None = None) -> Ledger:
        """Apply `edit` to the latest ledger, and return the outcome.

        `edit` may be called several times. `checkpoint` is the file of a version that it adds.
        """
        current = self.read()
        if _edited(current, edit) == current and self._in_step(current):
            return current

        def commit(before: Ledger | None) -> Ledger | None:
            before = before or self.read()
            after = _edited(before, edit)
            self._store_files(before, after, checkpoint)
            return None if after == before else after

        with self.store.lock(f"{self.name}/registry"):
            # It exists before any other file does, so that only a lost registry is ever missing.
            self.store.update(self._key, Ledger, lambda found: None if found else self.read())
            ledger = self.store.update(self._key, Ledger, commit)
            assert ledger is not None
            for key, content in self._derived(ledger).items():
                if self.store.read(key) != content:
                    self.store.write(key, content)
        return ledger

    def rollback(self, to: int | None = None, why: str = "") -> Entry:
        """Make version `to` the champion, or else the one that the champion replaced."""
        known = self.read()
        left = self._existing(known, None)
        if to is None and known.history[-1].event == "rollback" and not self._published(known):
            to = left.number  # A crash cut that rollback off: finish it, and go no further back.
        target = self._existing(known, to) if to is not None else self._predecessor(known, left)
        reason = f"Version {target.number} is the champion again, in place of version {left.number}"

        def edit(ledger: Ledger) -> None:
            if ledger.champion == target.number:
                return
            if ledger.champion != left.number:
                raise StoreError(
                    f"Version {ledger.champion} became the champion during the rollback, so "
                    "nothing was changed. See `rlpipe policies`, and try again."
                )
            ledger.version(left.number).rolled_back = target.number < left.number
            ledger.version(target.number).rolled_back = False
            entry = Entry(event="rollback", reason=_because(reason, why), champion=target.number)
            ledger.history.append(entry)

        last = self.change(edit).history[-1]
        if last.event == "rollback":
            return last
        already = f"Version {target.number} is the champion already."
        return Entry(event="rollback", reason=already, champion=target.number)

    def set_hold(self, held: bool, why: str = "") -> Entry:
        reason = _because("Promotions are on hold" if held else "Promotions are allowed", why)
        entry = Entry(event="hold" if held else "release", reason=reason, champion=None)

        def edit(ledger: Ledger) -> None:
            if (ledger.hold is not None) != held:
                ledger.history.append(entry.model_copy(update={"champion": ledger.champion}))

        return self.change(edit).hold or entry

    def _existing(self, ledger: Ledger, number: int | None) -> Version:
        if ledger.reigning is None:
            raise InputError(
                f"{self.name!r} has no champion yet. `rlpipe run` makes one if a policy passes the "
                "gate, and `rlpipe policies` shows the verdicts so far."
            )
        if number is not None and not 1 <= number <= len(ledger.versions):
            raise InputError(
                f"{self.name!r} has no version {number}: its latest is {len(ledger.versions)}. "
                "See `rlpipe policies`."
            )
        return ledger.reigning if number is None else ledger.version(number)

    def _predecessor(self, ledger: Ledger, champion: Version) -> Version:
        number = champion.replaces
        while number is not None and ledger.version(number).rolled_back:
            number = ledger.version(number).replaces
        if number is None:
            raise InputError(
                f"Version {champion.number} of {self.name!r} has no earlier version to go back to. "
                "`rlpipe policies` lists the versions, and `--to` names one."
            )
        return ledger.version(number)

    def _left_traces(self) -> bool:
        copies = (self.store.read(key) for key in (self._copy_key, self._champion_key))
        return any(copy is not None for copy in copies) or bool(
            self.store.keys(f"{self.name}/versions")
        )

    def _key_of(self, version: Version, kind: str) -> str:
        return f"{self.name}/{version.files[kind]}"

    def _store_files(self, before: Ledger, after: Ledger, checkpoint: Path | None) -> None:
        champion = after.reigning
        if champion is None:
            return
        if champion.number > len(before.versions):
            assert checkpoint is not None
            content = checkpoint.read_bytes()
            if sha256(content).hexdigest() != champion.weights:
                raise DamagedError(f"{checkpoint} changed after it was validated. Run again.")
            self.store.write(self._key_of(champion, "policy"), content)
        elif after.champion != before.champion:
            self.policy(champion)
        if not self._export_is_ready(champion):
            champion.onnx = None
            if self._export:
                content = self._export(self.policy(champion))
                champion.onnx = sha256(content).hexdigest()
                self.store.write(self._key_of(champion, "onnx"), content)

    def _export_is_ready(self, version: Version) -> bool:
        if version.onnx is None:
            return self._export is None
        with suppress(DamagedError):
            return bool(self.store.local(self._key_of(version, "onnx"), version.onnx))
        return False

    def _in_step(self, ledger: Ledger) -> bool:
        champion = ledger.reigning
        return self._published(ledger) and (champion is None or self._export_is_ready(champion))

    def _published(self, ledger: Ledger) -> bool:
        return all(self.store.read(key) == body for key, body in self._derived(ledger).items())

    def _derived(self, ledger: Ledger) -> dict[str, bytes]:
        """The objects that follow from the ledger, in the order in which they are written."""
        objects = {self._copy_key: encode(ledger)} if ledger.history else {}
        if champion := ledger.reigning:
            pointer = {
                "format": CHAMPION_FORMAT,
                "name": self.name,
                "version": champion.number,
                "files": champion.files,
                "checksums": champion.checksums,
            }
            objects[self._champion_key] = json.dumps(pointer, indent=2).encode() + b"\n"
        return objects


def needed_artifacts(store: Store) -> set[str]:
    """What the versions of every pipeline in the store came from. A lost registry raises."""
    copies = (Path(key).stem for key in store.keys(_COPIES))
    ledgers = [Registry(store, name).read() for name in sorted({*store.pipelines(), *copies})]
    return {each for ledger in ledgers for version in ledger.versions for each in version.lineage}


def _edited(ledger: Ledger, edit: Callable[[Ledger], None]) -> Ledger:
    edited = ledger.model_copy(deep=True)
    edit(edited)
    return edited


def _because(what: str, why: str) -> str:
    return f"{what}: {why.rstrip('.')}." if why else f"{what}."
