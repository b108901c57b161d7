"""The controller that already runs, as `gate.baseline` names it."""

from dataclasses import dataclass
from pathlib import Path

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.policy.header import checkpoint_file
from rlpipe.store.documents import checksum
from rlpipe.store.remote import mirror
from rlpipe.validation.evidence import BaselineKind
from rlpipe.validation.own_controller import OwnPolicy
from rlpipe.validation.rounds import LOG, Contender

_KEY = "gate.baseline"


@dataclass(frozen=True)
class Baseline:
    kind: BaselineKind
    name: str
    identity: str
    """A checkpoint counts by its content, and a function by its module's source."""
    own: OwnPolicy | None = None

    @classmethod
    def of(cls, settings: PipelineSettings) -> "Baseline | None":
        """A language model's log holds examples, and no controller's returns."""
        name, given = settings.gate.baseline, "baseline" in settings.gate.model_fields_set
        own = OwnPolicy.named(name, _KEY, settings) if given else OwnPolicy.to_start_from(settings)
        if own:
            return cls("function", own.name, own.identity, own)
        if name is None or (name == LOG and (settings.data is None or settings.kind == "language")):
            return None
        if name == LOG:
            return cls("log", name, name)
        location = settings.resolve(name)
        try:
            file = checkpoint_file(mirror(location))
        except InputError:
            raise InputError(
                f"{_KEY} should be `log`, a policy file, `module:function` or null, and there is "
                f"no checkpoint at {location}."
            ) from None
        return cls("policy", str(file), checksum(file))

    def contender(self, dataset: Path) -> Contender:
        if self.own:
            return self.own.controller(Dataset(dataset).spaces)
        return LOG if self.kind == "log" else Path(self.name)
