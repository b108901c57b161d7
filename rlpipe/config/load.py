"""Reading a pipeline file."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from rlpipe.config.pipeline import PipelineSettings


def load_pipeline(path: str | Path, overrides: Sequence[str] = ()) -> PipelineSettings:
    file = Path(path).absolute()
    document = yaml.safe_load(file.read_text())
    for override in overrides:
        dotted, value = override.split("=", 1)
        *sections, key = dotted.split(".")
        section = document
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = yaml.safe_load(value)
    return PipelineSettings.model_validate(document, context={"folder": str(file.parent)})
