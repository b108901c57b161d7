"""A policy that the user already has: `module:function`, or an ONNX file."""

import re
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from rlpipe.config.base import is_url
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import InputError
from rlpipe.plugins import import_named, source_digest
from rlpipe.spaces.specs import Spaces
from rlpipe.store.remote import mirror
from rlpipe.validation.own_controller import OwnController


def names_code(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name))


@dataclass(frozen=True)
class OwnPolicy:
    name: str
    key: str
    """The setting or option that names it."""
    settings: PipelineSettings = field(repr=False)

    @classmethod
    def named(cls, name: str | None, key: str, settings: PipelineSettings) -> "OwnPolicy | None":
        """`name` may be code, so it must come from the pipeline file or the command line."""
        if not (name and (names_code(name) or name.lower().endswith(".onnx"))):
            return None
        if settings.kind == "language" or (settings.kind == "team" and key != "gate.baseline"):
            raise InputError(f"{key} must be a policy file for `kind: {settings.kind}`.")
        return cls(name, key, settings)

    @classmethod
    def to_start_from(cls, settings: PipelineSettings) -> "OwnPolicy | None":
        finetune = settings.finetune if settings.finetunes else None
        return cls.named(finetune.start if finetune else None, "finetune.from", settings)

    @property
    def identity(self) -> str:
        """A function counts by its module's source, and an ONNX file by its content."""
        if names_code(self.name):
            return f"{self.name} {source_digest(self.name, self.key, self.settings)}"
        return sha256(self._onnx()).hexdigest()

    def controller(self, spaces: Spaces) -> OwnController:
        if spaces.observation.images:
            raise InputError(f"{self.key} would be given shrunk images. Name a checkpoint.")
        if names_code(self.name):
            code = import_named(self.name, self.key, self.settings)
        else:
            from rlpipe.policy.onnx_function import onnx_function

            code = onnx_function(self._onnx(), f"{self.key}: {self.name}", spaces)
        return OwnController(self.name, code, spaces, key=self.key)

    def _onnx(self) -> bytes:
        """With any weights that its exporter put in a file beside it."""
        import onnx

        location = self.settings.resolve(self.name)
        try:
            model = onnx.load(Path(mirror(location) if is_url(location) else location), "protobuf")
        except Exception as error:  # Neither onnx's nor protobuf's have a base of their own.
            raise InputError(f"{self.key}: cannot read {self.name} as ONNX: {error}") from None
        content: bytes = model.SerializeToString()
        return content
