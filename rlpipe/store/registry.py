"""A pipeline's champion, its earlier versions and its history.

A change takes effect when `registry.json` is replaced. The files that it names are written
before that, and `champion.json` after it, so that the next command can finish what a crash cut off.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlpipe.errors import InputError, StoreError
from rlpipe.store.documents import DamagedError
from rlpipe.store.registry_files import VersionFiles
from rlpipe.store.registry_records import Entry, Experiment, Ledger, TrialVerdict, Version
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)

CHAMPION_FORMAT = 1
_COPIES = "_registries"


@dataclass(frozen=True)
class Promoted:
    record: Version
    policy: Path
    """Its checkpoint, checked, on this machine."""


class Registry(VersionFiles):
    def __init__(
        self, store: Store, name: str, export: Callable[[Path], bytes] | None = None
    ) -> None:
        super().__init__(store, name, export)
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

    def repair(self) -> Ledger:
        """Put right the champion's files and `champion.json`, or raise if that cannot be done."""
        ledger, mended = self.read(), []
        if ledger.reigning:
            self.policy(ledger.reigning)
        if not self._in_step(ledger):
            ledger = self.change(lambda _: None)
            mended.append(self._champion_key)
        mended += self.mend(ledger.reigning) if ledger.reigning else []
        for key in mended:
            logger.warning(
                "%s did not agree with the registry, and is written again.",
                self.store.describe(key),
            )
        return ledger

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
            self.store_for(before, after, checkpoint)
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

    def rollback(self, to: int | Literal["baseline"] | None = None, why: str = "") -> Entry:
        """Make version `to` the champion, or none, or else the one that the champion replaced."""
        known = self.read()
        if isinstance(to, int):
            return self._go_back(known, self._existing(known, to).number, why)
        if to == "baseline":
            return self._go_back(known, None, why)
        if not self._cut_off(known) and _predecessor(known, self._existing(known, None)) is None:
            raise InputError(
                f"Version {known.champion} of {self.name!r} has no earlier version to go back to. "
                "`rlpipe policies` lists the versions, and `--to` names one. `--to baseline` "
                "leaves no champion."
            )
        return self.fall_back(why)

    def fall_back(self, why: str = "") -> Entry:
        """Go back to the version that the champion replaced, or else to having no champion."""
        known = self.read()
        if known.reigning is None or self._cut_off(known):
            return self._go_back(known, known.champion, why)
        return self._go_back(known, _predecessor(known, known.reigning), why)

    def _cut_off(self, ledger: Ledger) -> bool:
        """Whether a crash left a rollback half done. It is finished, and goes no further back."""
        last = ledger.history[-1].event if ledger.history else None
        return last == "rollback" and not self._published(ledger)

    def _go_back(self, known: Ledger, target: int | None, why: str) -> Entry:
        left = known.champion
        state = f"Version {target} is the champion" if target else "The baseline is in charge"
        reason = f"{state} again, in place of " + (f"version {left}" if left else "the baseline")

        def edit(ledger: Ledger) -> None:
            if ledger.champion == target:
                return
            if ledger.champion != left:
                raise StoreError(
                    "The champion changed during the rollback, so nothing was changed. See "
                    "`rlpipe policies`, and try again."
                )
            if left:
                ledger.version(left).rolled_back = (target or 0) < left
            if target:
                ledger.version(target).rolled_back = False
            entry = Entry(event="rollback", reason=_because(reason, why), champion=target)
            ledger.history.append(entry)

        history = self.change(edit).history
        if history and history[-1].event == "rollback":
            return history[-1]
        return Entry(event="rollback", reason=f"{state} already.", champion=target)

    def set_hold(self, held: bool, why: str = "") -> Entry:
        reason = _because("Promotions are on hold" if held else "Promotions are allowed", why)
        entry = Entry(event="hold" if held else "release", reason=reason, champion=None)

        def edit(ledger: Ledger) -> None:
            if (ledger.hold is not None) != held:
                ledger.history.append(entry.model_copy(update={"champion": ledger.champion}))

        return self.change(edit).hold or entry

    def start_experiment(self, started: Experiment) -> None:
        """A new one, or one that goes on."""

        def edit(ledger: Ledger) -> None:
            if ledger.running or ledger.champion != started.against:
                raise StoreError("The registry changed meanwhile, so nothing was started.")
            ledger.format = Ledger().format  # An older release must not take it for damage.
            ledger.experiments[started.number - 1 : started.number] = [started]
            entry = Entry(event=started.kind, reason=started.reason, champion=ledger.champion)
            ledger.history.append(entry)

        self.change(edit)

    def end_experiment(
        self, started: Experiment, reason: str, verdict: TrialVerdict | None
    ) -> Experiment:
        """Whoever ends it first says why."""

        def edit(ledger: Ledger) -> None:
            if (own := ledger.running) and own == started:
                own.running, own.reason, own.verdict = False, reason, verdict
                ledger.history.append(
                    Entry(event=own.kind, reason=reason, champion=ledger.champion)
                )

        return self.change(edit).experiments[started.number - 1]

    def _existing(self, ledger: Ledger, number: int | None) -> Version:
        if not ledger.versions:
            raise InputError(
                f"{self.name!r} has no champion yet. `rlpipe run` makes one if a policy passes the "
                "gate, and `rlpipe policies` shows the verdicts so far."
            )
        if number is None and (number := ledger.champion) is None:
            raise InputError(
                f"{self.name!r} has no champion since it was rolled back to the baseline. "
                "`rlpipe policies` lists its versions."
            )
        if not 1 <= number <= len(ledger.versions):
            raise InputError(
                f"{self.name!r} has no version {number}: its latest is {len(ledger.versions)}. "
                "See `rlpipe policies`."
            )
        return ledger.version(number)

    def _left_traces(self) -> bool:
        copied = any(self.store.read(k) is not None for k in (self._copy_key, self._champion_key))
        return copied or bool(self.store.keys(f"{self.name}/versions"))

    def _in_step(self, ledger: Ledger) -> bool:
        champion = ledger.reigning
        return self._published(ledger) and (champion is None or self.export_is_ready(champion))

    def _published(self, ledger: Ledger) -> bool:
        return all(self.store.read(key) == body for key, body in self._derived(ledger).items())

    def _derived(self, ledger: Ledger) -> dict[str, bytes]:
        """The objects that follow from the ledger, in the order in which they are written."""
        objects = {self._copy_key: self.store.read(self._key) or b""} if ledger.history else {}
        if ledger.versions:  # With no champion it stays, so that a watcher can tell that from loss.
            champion = ledger.reigning
            pointer = {
                "format": CHAMPION_FORMAT,
                "name": self.name,
                "version": ledger.champion,
                "files": champion.files if champion else {},
                "checksums": champion.checksums if champion else {},
            }
            objects[self._champion_key] = json.dumps(pointer, indent=2).encode() + b"\n"
        return objects


def needed_artifacts(store: Store) -> set[str]:
    """What the versions of every pipeline in the store came from. A lost registry raises."""
    copies = (Path(key).stem for key in store.keys(_COPIES))
    ledgers = [Registry(store, name).read() for name in sorted({*store.pipelines(), *copies})]
    return {each for ledger in ledgers for version in ledger.versions for each in version.lineage}


def _predecessor(ledger: Ledger, champion: Version) -> int | None:
    number = champion.replaces
    while number is not None and ledger.version(number).rolled_back:
        number = ledger.version(number).replaces
    return number


def _edited(ledger: Ledger, edit: Callable[[Ledger], None]) -> Ledger:
    edited = ledger.model_copy(deep=True)
    edit(edited)
    return edited


def _because(what: str, why: str) -> str:
    return f"{what}: {why.rstrip('.')}." if why else f"{what}."
