"""A language model as a kind of task: an episode is one prompt and its response."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from rlpipe.config.language import FinetuneGRPO, LanguagePipeline, PretrainSFT
from rlpipe.config.stage import Section
from rlpipe.data.writers import whole_or_absent
from rlpipe.errors import InputError
from rlpipe.ingest.cache import content_of
from rlpipe.ingest.findings import LogSummary
from rlpipe.ingest.sources import Logs, Source
from rlpipe.kinds.base import Kind
from rlpipe.language.corpus import prompts_for, read_corpus
from rlpipe.language.header import MODEL_FILES, model_folder
from rlpipe.plugins import source_digest
from rlpipe.progress import Progress
from rlpipe.store.artifact import Artifact
from rlpipe.store.checkpoints import Saved
from rlpipe.training.handoff import Inputs
from rlpipe.validation.rounds import PURPOSES, Evaluator

if TYPE_CHECKING:
    from rlpipe.training.trainer import Trainer


class Language(Kind[LanguagePipeline]):
    frames_log: ClassVar[str] = "frames/responses.jsonl"
    export_name: ClassVar[str] = "policy"

    def env_identity(self) -> dict[str, Any]:
        env = self.settings.env
        return env.as_json() | {"source": source_digest(env.reward, "env.reward", env)}

    def read(self, logs: Logs, out: Path | None, progress: Progress) -> LogSummary:
        from rlpipe.language.reading import read

        return read(logs, self.settings, out, progress)

    def new_transitions(self, dataset: Path, earlier: Path | None) -> int:
        known = Counter(map(json.dumps, read_corpus(earlier) if earlier else []))
        return (Counter(map(json.dumps, read_corpus(dataset))) - known).total()

    def training_identity(self, section: Section, fresh: bool) -> dict[str, Any]:
        lora, env = self.settings.network.lora, self.settings.env
        uses_env = isinstance(section, FinetuneGRPO) or section.eval_interval
        return {
            "model": self._model_identity() if fresh else None,
            "lora": lora and lora.as_json(),
            "env": self.env_identity() if uses_env else {"max_new_tokens": env.max_new_tokens},
            "code": self.hooks_code(section),
        }

    def _model_identity(self) -> dict[str, Any]:
        """A folder counts by its content, wherever it lies."""
        network = self.settings.network
        if (folder := model_folder(network)) is None:
            return network.as_json("lora")
        files = sorted({file for pattern in MODEL_FILES for file in folder.glob(pattern)})
        contents = {file.name: content_of(Source(file, file.name, named=True)) for file in files}
        return {"files": contents, "chat_template": network.chat_template}

    def trainer(self, section: Section, inputs: Inputs) -> "Trainer":
        from rlpipe.language.objective import build_trainer

        assert isinstance(section, PretrainSFT | FinetuneGRPO)
        return build_trainer(self.settings, section, inputs)

    @classmethod
    def rescue_frames(cls, saved: Saved, copies: int, dataset: Path, out: Path) -> None:
        (out / "frames").mkdir()
        (out / cls.frames_log).write_bytes(b"".join(saved.frames))

    def protocol(self, dataset: Artifact) -> dict[str, Any]:
        return super().protocol(dataset) | {
            "dataset": dataset.content,
            "holdout": self.settings.holdout,
        }

    def evaluator(self, dataset: Path, source: str) -> Evaluator:
        from rlpipe.language.evaluator import HeldOutPrompts

        return HeldOutPrompts(self.settings, read_corpus(dataset), source)

    def check(self, dataset: Path) -> None:
        lines = read_corpus(dataset)
        for purpose in (None, *PURPOSES):
            prompts_for(purpose, lines, self.settings.holdout)

    def misfit(self, policy: Path, label: str, dataset: Path) -> str | None:
        """Any model can be given any prompt."""

    def episode_limit(self) -> int:
        return 1

    @classmethod
    def load_policy(cls, checkpoint: Path, device: str, factory: Any) -> Any:
        from rlpipe.language.model import load_model
        from rlpipe.language.tokens import LanguagePolicy

        model = load_model(checkpoint)
        model.network.to(device)
        return LanguagePolicy(model)

    def export(self, checkpoint: Path, out: Path) -> None:
        if out.exists() and not (out.is_dir() and not any(out.iterdir())):
            raise InputError(f"{out} exists already, and is not overwritten. Choose another --out.")
        from rlpipe.language.model import load_model, write_folder

        with whole_or_absent(out) as aside:
            write_folder(load_model(checkpoint), aside)
