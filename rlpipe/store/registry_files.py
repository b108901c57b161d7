"""The checkpoint and the ONNX file of each of a pipeline's versions."""

import logging
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from rlpipe.store.documents import DamagedError
from rlpipe.store.registry_records import Ledger, Version
from rlpipe.store.store import Store

logger = logging.getLogger(__name__)


class VersionFiles:
    def __init__(self, store: Store, name: str, export: Callable[[Path], bytes] | None) -> None:
        """With `export`, no version becomes the champion before its ONNX file is stored."""
        self.store, self.name, self._export = store, name, export

    def location_of(self, version: Version) -> str:
        return self.store.describe(self.key_of(version, "policy"))

    def onnx(self, version: Version) -> Path:
        return self.store.local(self.key_of(version, "onnx"), version.onnx)

    def policy(self, version: Version) -> Path:
        """A version's checkpoint. A damaged one is replaced from its artifact, if that is whole."""
        key = self.key_of(version, "policy")
        try:
            return self.store.local(key, version.weights)
        except DamagedError as error:
            problem = str(error)
        if self.store.read(key) is not None:
            problem += f" It is set aside in {self.store.set_aside(key)}."
        origin = self.store.get(version.origin) if version.origin else None
        if file := origin and origin.file_with(version.weights):
            self.store.write(key, file.read_bytes())
            logger.warning("%s Version %d is restored from its origin.", problem, version.number)
            return self.store.local(key, version.weights)
        raise DamagedError(
            f"{problem} Version {version.number} of {self.name!r} cannot be rebuilt. Restore the "
            "file from a backup, or choose another version with `rlpipe rollback`."
        )

    def mend(self, version: Version) -> list[str]:
        """A bucket's object may be damaged while this machine's copy of it is whole."""
        mended = []
        for kind, checksum in version.checksums.items():
            key = self.key_of(version, kind)
            if sha256(self.store.read(key) or b"").hexdigest() != checksum:
                self.store.write(key, self.store.local(key, checksum).read_bytes())
                mended.append(key)
        return mended

    def key_of(self, version: Version, kind: str) -> str:
        return f"{self.name}/{version.files[kind]}"

    def store_for(self, before: Ledger, after: Ledger, checkpoint: Path | None) -> None:
        champion = after.reigning
        if champion is None:
            return
        if champion.number > len(before.versions):
            assert checkpoint is not None
            content = checkpoint.read_bytes()
            if sha256(content).hexdigest() != champion.weights:
                raise DamagedError(f"{checkpoint} changed after it was validated. Run again.")
            self.store.write(self.key_of(champion, "policy"), content)
        elif after.champion != before.champion:
            self.policy(champion)
        if not self.export_is_ready(champion):
            champion.onnx = None
            if self._export:
                content = self._export(self.policy(champion))
                champion.onnx = sha256(content).hexdigest()
                self.store.write(self.key_of(champion, "onnx"), content)

    def export_is_ready(self, version: Version) -> bool:
        if version.onnx is None:
            return self._export is None
        with suppress(DamagedError):
            return bool(self.onnx(version))
        return False
