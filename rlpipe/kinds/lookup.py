"""Finding a kind of task by its name."""

import importlib
import importlib.util
from typing import Any

from rlpipe.config.pipeline import KindName, PipelineSettings
from rlpipe.errors import InputError
from rlpipe.extras import install_hint
from rlpipe.kinds.base import Kind

# Its module, its extra, and what that installs.
_KINDS: dict[KindName, tuple[str, str, tuple[str, ...]]] = {
    "control": ("rlpipe.kinds.control", "", ()),
    "team": ("rlpipe.team.kind", "marl", ("pettingzoo",)),
    "language": ("rlpipe.language.kind", "llm", ("transformers", "peft")),
}


def kind_named(name: KindName) -> type[Kind[Any]]:
    module, extra, needs = _KINDS[name]
    if missing := [need for need in needs if importlib.util.find_spec(need) is None]:
        raise InputError(f"`kind: {name}` needs {' and '.join(missing)}. {install_hint(extra)}")
    found: type[Kind[Any]] = getattr(importlib.import_module(module), name.title())
    return found


def kind_of(settings: PipelineSettings) -> Kind[Any]:
    return kind_named(settings.kind)(settings)
