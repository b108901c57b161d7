"""How a language model's checkpoint describes itself, and where a model's files are."""

from pathlib import Path
from typing import Any, ClassVar

from rlpipe.config.language import ModelSettings
from rlpipe.config.pipeline import KindName
from rlpipe.errors import InputError
from rlpipe.policy.header import Label

MODEL_FILES = ("*.safetensors", "*.json", "*.txt", "*.model", "*.jinja")


class LanguageHeader(Label):
    of_kind: ClassVar[KindName | None] = "language"

    config: dict[str, Any]
    """What transformers keeps in config.json."""
    special_tokens: dict[str, str]
    chat_template: str | None
    stop_tokens: list[int]
    max_new_tokens: int


def model_folder(settings: ModelSettings) -> Path | None:
    """None for a Hugging Face name."""
    if (folder := Path(settings.resolve(settings.model))).is_dir():
        return folder
    if settings.model.startswith((".", "/", "~")) or folder.exists():
        raise InputError(f"network.model: {folder} is not a folder.")
    return None
