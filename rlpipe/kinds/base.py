"""A kind of task, as the stages see it: its data, its learners, its evaluator and its policy.

Making one imports nothing heavy, since a run that reuses everything asks it for identities alone.
"""

import importlib
import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from rlpipe.config.hooks import CustomHookSettings
from rlpipe.config.pipeline import KindName, PipelineSettings
from rlpipe.config.stage import Section
from rlpipe.data.drift import Drift
from rlpipe.errors import InputError, install_hint
from rlpipe.ingest.findings import LogSummary
from rlpipe.ingest.sources import Logs, Source, find_sources, within_days
from rlpipe.plugins import source_digest
from rlpipe.progress import Progress
from rlpipe.store.artifact import Artifact
from rlpipe.store.checkpoints import Saved
from rlpipe.training.handoff import Inputs
from rlpipe.validation.rounds import Evaluator

if TYPE_CHECKING:
    from rlpipe.training.trainer import Trainer

Pipeline = TypeVar("Pipeline", bound=PipelineSettings)
# Its module, its extra, and what that installs.
_KINDS: dict[KindName, tuple[str, str, tuple[str, ...]]] = {
    "control": ("rlpipe.kinds.control", "", ()),
    "team": ("rlpipe.team.kind", "marl", ("pettingzoo",)),
    "language": ("rlpipe.language.kind", "llm", ("transformers", "peft")),
}


class Kind(ABC, Generic[Pipeline]):
    frames_log: ClassVar[str] = "frames"
    """What in a fine-tuning's artifact can be read as a log."""
    export_name: ClassVar[str] = "policy.onnx"

    def __init__(self, settings: Pipeline) -> None:
        self.settings = settings

    # Its data

    @abstractmethod
    def env_identity(self) -> dict[str, Any] | None: ...

    @abstractmethod
    def read(self, logs: Logs, out: Path | None, progress: Progress) -> LogSummary:
        """Check the logs. With `out`, refuse them on errors, or else write the dataset there."""

    def reading_identity(self) -> dict[str, Any]:
        """What decides the dataset, besides `data` and the environment."""
        return {}

    def sources(self, store: Path) -> list[Source]:
        """Every log that the pipeline learns from. The store's folder is not searched."""
        return find_sources(self.settings.log, store)

    def inspect(self, out: Path | None, progress: Progress) -> LogSummary:
        """`read`, outside any store."""
        files = self.sources(Path(self.settings.resolve(self.settings.store)))
        return self.read(Logs(within_days(files, self.settings.log.window.days)), out, progress)

    @abstractmethod
    def new_transitions(self, dataset: Path, earlier: Path | None) -> int:
        """How many lie in episodes that the earlier dataset does not have."""

    def drift(self, dataset: Path, earlier: Path) -> Drift | None:
        return None

    # Its learners

    @abstractmethod
    def training_identity(self, section: Section, fresh: bool) -> dict[str, Any]:
        """What decides a stage's weights, besides its section, its inputs and the seed."""

    def hooks_code(self, section: Section) -> list[str | None]:
        """Digests of the source of the section's own hooks, optimizers and algorithm."""
        named = {
            f"{section.stage}.hooks.{place}": hook.name
            for place, hook in enumerate(section.hooks)
            if isinstance(hook, CustomHookSettings)
        }
        for part, optimizer in section.optimizers:
            for key, each in {"class": optimizer, "scheduler.class": optimizer.scheduler}.items():
                # Finding one of torch's own modules would import torch.
                if each and ":" in (each.named or "") and not each.named.startswith("torch."):
                    named[f"{section.stage}.optimizers.{part}.{key}"] = each.named
        if section.plugin:
            named[f"{section.stage}.algorithm"] = section.plugin.target
        return [source_digest(name, key, self.settings) for key, name in named.items()]

    @abstractmethod
    def trainer(self, section: Section, inputs: Inputs) -> "Trainer": ...

    @classmethod
    @abstractmethod
    def rescue_frames(cls, saved: Saved, copies: int, dataset: Path, out: Path) -> None:
        """Write a checkpoint's frames as a log, at `frames_log` in `out`."""

    # Its evaluator

    def protocol(self, dataset: Artifact) -> dict[str, Any]:
        """Everything but the policies that decides the scores."""
        validation = self.settings.validation
        return {
            "env": self.env_identity(),
            "episodes": validation.episodes,
            "scenarios": {name: each.kwargs for name, each in validation.scenarios.items()},
        }

    @abstractmethod
    def evaluator(self, dataset: Path, source: str) -> Evaluator:
        """Its cases derive from `source`."""

    @abstractmethod
    def check(self, dataset: Path) -> None:
        """Raise now what a later stage would raise after hours of training."""

    def try_env(self, dataset: Path) -> None:
        """As `check`, for what takes steps of the environment."""
        return

    def trial_steps(self, episode_steps: int) -> int:
        """The most that `try_env` takes."""
        return 0

    @abstractmethod
    def misfit(self, policy: Path, label: str, dataset: Path) -> str | None:
        """Why a checkpoint of this kind cannot do this pipeline's task, or None if it can."""

    @abstractmethod
    def episode_limit(self) -> int | None:
        """The most simulator steps in an episode, where something limits them."""

    def task(self) -> str | None:
        """A name that a champion must share."""
        return None

    def reference_returns(self, logged: Sequence[float] | None) -> tuple[float, float] | None:
        return self.settings.validation.reference

    # Its policy

    @classmethod
    @abstractmethod
    def load_policy(cls, checkpoint: Path, device: str, factory: Any) -> Any: ...

    def onnx(self, checkpoint: Path) -> bytes:
        raise InputError(f"`kind: {self.settings.kind}` has no ONNX form.")

    @abstractmethod
    def export(self, checkpoint: Path, out: Path) -> None:
        """Write the policy in a form that needs no rlpipe."""


def kind_named(name: KindName) -> type[Kind[Any]]:
    module, extra, needs = _KINDS[name]
    if missing := [need for need in needs if importlib.util.find_spec(need) is None]:
        raise InputError(f"`kind: {name}` needs {' and '.join(missing)}. {install_hint(extra)}")
    found: type[Kind[Any]] = getattr(importlib.import_module(module), name.title())
    return found


def kind_of(settings: PipelineSettings) -> Kind[Any]:
    return kind_named(settings.kind)(settings)
