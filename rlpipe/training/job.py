"""What an algorithm's loss is made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.env import EnvSettings
from rlpipe.config.optimizers import Shape
from rlpipe.config.stage import OfflineSettings, OffPolicySettings, OnlineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header
from rlpipe.seeds import derive_seed
from rlpipe.training.compute.plan import ResolvedRuntime

Section = TypeVar("Section", bound=OfflineSettings | OnlineSettings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[Section]):
    pipeline: EpisodicPipeline
    settings: Section
    """The stage's section of the pipeline."""
    agent: Agent
    """On the runtime's device."""
    handed_over: Header
    """The agent's header before this algorithm took it over."""
    pretrained: bool
    """Whether the agent has learned anything yet."""
    from_a_clone: bool
    """Whether that is at most to copy the logging controller."""
    dataset: Dataset | None
    env: EnvSettings | None
    """What the stage plays in: the pipeline's own environment, or the learned one."""
    simulator: Path | None
    """The folder that `fit` wrote."""
    runtime: ResolvedRuntime

    @property
    def online(self) -> bool:
        return isinstance(self.settings, OnlineSettings)

    @property
    def actor_schedule(self) -> Shape:
        """Offline, an actor at a constant rate keeps swinging, and the last one is luck."""
        return "constant" if self.online else "cosine"

    def seed_for(self, purpose: str) -> int:
        return derive_seed(self.pipeline.seed, self.settings.stage, purpose)


AnyJob = Job[OfflineSettings | OnlineSettings]
ReplayJob = Job[OfflineSettings | OffPolicySettings]
