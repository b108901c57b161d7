"""The controller that already runs, as `gate.baseline` names it."""

import re
from dataclasses import dataclass
from pathlib import Path

from rlpipe.config.base import is_url
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.plugins import import_named, source_digest
from rlpipe.policy.header import checkpoint_file
from rlpipe.store.documents import checksum
from rlpipe.store.remote import mirror
from rlpipe.validation.evidence import BaselineKind
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.rounds import LOG, Player

_KEY = "gate.baseline"


@dataclass(frozen=True)
class Baseline:
    settings: PipelineSettings
    kind: BaselineKind
    name: str
    identity: str
    """A checkpoint counts by its content, and a function by its module's source."""

    @classmethod
    def of(cls, settings: PipelineSettings) -> "Baseline | None":
        """A language model's log holds examples, and no controller's returns."""
        name = settings.gate.baseline
        if name is None or (name == LOG and (settings.data is None or settings.kind == "language")):
            return None
        if name == LOG:
            return cls(settings, "log", name, name)
        if re.fullmatch(r"[\w.]+:[\w.]+", name):
            if settings.kind == "language":
                raise InputError(f"{_KEY} must be a policy file or null for `kind: language`.")
            return cls(settings, "function", name, f"{name} {source_digest(name, _KEY, settings)}")
        location = settings.resolve(name)
        try:
            file = checkpoint_file(mirror(location) if is_url(location) else location)
        except InputError:
            raise InputError(
                f"{_KEY} should be `log`, a policy file, `module:function` or null, and there is "
                f"no checkpoint at {location}."
            ) from None
        return cls(settings, "policy", str(file), checksum(file))

    def player(self, dataset: Path) -> Player:
        if self.kind != "function":
            return LOG if self.kind == "log" else Path(self.name)
        code = import_named(self.name, _KEY, self.settings)
        return OwnController(self.name, code, Dataset(dataset).spaces)
