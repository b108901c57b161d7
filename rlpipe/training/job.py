"""What a trainer factory is given, and the assembly that all factories share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from rlpipe.config.env import EnvSettings
from rlpipe.config.optimizers import Shape
from rlpipe.config.stage import OfflineSettings, OffPolicySettings, OnlineSettings, StageSettings
from rlpipe.data.dataset import Dataset, Layout
from rlpipe.policy.agent import Agent
from rlpipe.policy.header import Header
from rlpipe.seeds import derive_seed
from rlpipe.training.compute.gradients import gradients_for
from rlpipe.training.compute.kernels import use_kernels
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.experience.batch import Batch, BatchBuilder, Experience
from rlpipe.training.experience.collector import Collector
from rlpipe.training.experience.driver import Ticks
from rlpipe.training.experience.replay import LogReplay, OnlineReplay, mixed, returns_to_go
from rlpipe.training.hooks.base import Floor, Logbook, add_played_curve
from rlpipe.training.loss import Loss
from rlpipe.training.metrics import Metrics
from rlpipe.training.schedules import offline_share
from rlpipe.training.stepper import Stepper
from rlpipe.training.trainer import Trainer

Section = TypeVar("Section", bound=OfflineSettings | OnlineSettings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[Section]):
    settings: Section
    agent: Agent
    """On the plan's device."""
    handed_over: Header
    """The agent's header before this algorithm took it over."""
    pretrained: bool
    """Whether the agent has learned anything yet."""
    dataset: Dataset | None
    env: EnvSettings | None
    plan: ResolvedRuntime
    seed: int
    holdout: float = 0.0

    @property
    def online(self) -> bool:
        return isinstance(self.settings, OnlineSettings)

    @property
    def actor_schedule(self) -> Shape:
        """Offline, an actor at a constant rate keeps swinging, and the last one is luck."""
        return "constant" if self.online else "cosine"

    def seed_for(self, purpose: str) -> int:
        return derive_seed(self.seed, self.settings.stage, purpose)


AnyJob = Job[OfflineSettings | OnlineSettings]
ReplayJob = Job[OfflineSettings | OffPolicySettings]


def assemble(job: ReplayJob, loss: Loss, *, needs_returns: bool = False) -> Trainer:
    """A trainer that fits `loss` to the log or, in fine-tuning, to the log and its own frames."""
    settings, metrics = job.settings, Metrics()
    log = log_replay(job, settings.n_step, needs_returns)
    if isinstance(settings, OfflineSettings):
        assert log is not None
        ticks = Ticks(common_interval(settings, plays=job.env is not None), settings.steps)
        return trainer_of(job, loss, ticks, lambda update, _: log.sample(update), metrics)
    collector = make_collector(job, loss, settings.n_step)

    def sample(update: int, frames: int) -> Batch:
        share = offline_share(settings, frames) if log else 0.0
        metrics.add("offline_share", share)
        return mixed(log, collector.replay, update, settings.batch_size, share)

    return trainer_of(job, loss, collector, sample, metrics)


def trainer_of(
    job: AnyJob,
    loss: Loss,
    collector: Collector | Ticks,
    sample: Callable[[int, int], Batch | Experience],
    metrics: Metrics,
) -> Trainer:
    settings = job.settings
    use_kernels(loss.to(job.plan.device), job.plan)
    trainer = Trainer(
        loss=loss,
        stepper=Stepper(loss, gradients_for(loss, job.plan), settings, job.plan, metrics),
        collector=collector,
        total_frames=settings.ticks,
        updates_due=settings.updates_due,
        sample=sample,
        metrics=metrics,
    )
    _watch(job, trainer)
    return trainer


def common_interval(settings: StageSettings, plays: bool) -> int:
    """Ticks end wherever the curve or a hook is due."""
    intervals = [getattr(hook, "interval", 0) for hook in settings.hooks]
    return math.gcd(settings.eval_interval if plays else 0, *intervals)


def log_replay(job: AnyJob, n_step: int, needs_returns: bool = False) -> LogReplay | None:
    """Also starts a new agent's values at the log's level."""
    if job.dataset is None:
        return None
    agent, device = job.agent, torch.device(job.plan.device)
    log = LogReplay(
        job.dataset,
        BatchBuilder(job.dataset.layout, agent.scaler, agent.header.gamma, n_step),
        batch_size=job.settings.batch_size,
        seed=job.seed_for("log"),
        device=device,
        holdout=job.holdout,
    )
    if needs_returns:
        returns = returns_to_go(job.dataset, agent.header.gamma) * agent.scaler.reward_scale
        log.returns = torch.from_numpy(returns).to(device)
    if not job.pretrained:
        block = log.block(0)
        agent.start_values_at(float(block.reward.mean() / (1 - block.discount.mean())))
    return log


def make_collector(job: AnyJob, loss: Loss, n_step: int) -> Collector:
    settings, agent = job.settings, job.agent
    assert job.env is not None
    assert isinstance(settings, OnlineSettings)
    layout = Layout.of(agent.header.spaces, masked=agent.discrete)
    frames = OnlineReplay(
        layout,
        BatchBuilder(layout, agent.scaler, agent.header.gamma, n_step),
        capacity=settings.frames,
        copies=settings.envs,
        batch_size=settings.batch_size,
        seed=job.seed_for("frames"),
        device=torch.device(job.plan.device),
    )
    loss.saw_masks = lambda: frames.masked
    return Collector(loss, job.env, settings, frames, job.seed_for("collection"))


def _watch(job: AnyJob, trainer: Trainer) -> None:
    settings, collector = job.settings, trainer.collector
    if isinstance(settings, OnlineSettings) and settings.floor:
        assert isinstance(collector, Collector)
        floor = Floor(trainer, settings.floor, job.handed_over)
        floor.register(trainer, "floor")
        collector.on_episode.append(floor.saw_episode)
    rewards = job.dataset and job.dataset.statistics
    logbook = Logbook(trainer, max(-rewards.reward_min, rewards.reward_max) if rewards else 0.0)
    logbook.register(trainer, "logbook")
    if isinstance(collector, Collector):
        collector.on_episode.append(logbook.saw_episode)
    if job.env and settings.eval_interval:  # last, since its environment may fail
        add_played_curve(trainer, job.env, settings, job.seed)
