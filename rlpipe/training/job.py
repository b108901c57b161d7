"""What a trainer factory is given, and the assembly that all factories share."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset, Layout
from rlpipe.policy.agent import Agent
from rlpipe.seeds import derive_seed
from rlpipe.training.batch import Batch, Gatherer
from rlpipe.training.collector import Collector, Ticks
from rlpipe.training.hooks import Curve, Floor, Logbook
from rlpipe.training.kernels import use_kernels
from rlpipe.training.loss import Loss
from rlpipe.training.metrics import Metrics
from rlpipe.training.plan import Plan
from rlpipe.training.replay import LogReplay, OnlineReplay, mixed, returns_to_go
from rlpipe.training.schedules import offline_share
from rlpipe.training.stepper import Stepper
from rlpipe.training.trainer import Trainer

Section = TypeVar("Section", bound=OfflineSettings | OnlineSettings, covariant=True)


@dataclass(frozen=True)
class Job(Generic[Section]):
    settings: Section
    agent: Agent
    """On the plan's device."""
    pretrained: bool
    """Whether the agent has learned anything yet."""
    dataset: Dataset | None
    env: EnvSettings | None
    plan: Plan
    seed: int
    holdout: float = 0.0

    @property
    def online(self) -> bool:
        return isinstance(self.settings, OnlineSettings)

    def seed_for(self, purpose: str) -> int:
        return derive_seed(self.seed, self.settings.stage, purpose)


AnyJob = Job[OfflineSettings | OnlineSettings]


def assemble(job: AnyJob, loss: Loss, *, needs_returns: bool = False) -> Trainer:
    """A trainer that fits `loss` to the log or, in fine-tuning, to the log and its own frames."""
    settings, agent = job.settings, job.agent
    use_kernels(loss.to(job.plan.device), job.plan)
    layout = Layout.of(agent.header.spaces)
    gather = Gatherer(layout, agent.scaler, agent.header.gamma, settings.n_step)
    log = _log_replay(job, gather, needs_returns)
    if isinstance(settings, OnlineSettings):
        trainer = _online_trainer(job, settings, loss, log, gather)
    else:
        assert log is not None
        metrics = Metrics()
        trainer = Trainer(
            loss=loss,
            stepper=Stepper(loss, settings, job.plan, settings.steps, metrics),
            collector=Ticks(settings.eval_interval if job.env else 0, settings.steps),
            total_frames=settings.steps,
            updates_due=lambda ticks: ticks,
            sample=lambda update, _: log.sample(update),
            metrics=metrics,
        )
    _watch(job, trainer)
    return trainer


def _log_replay(job: AnyJob, gather: Gatherer, needs_returns: bool) -> LogReplay | None:
    if job.dataset is None:
        return None
    agent, device = job.agent, torch.device(job.plan.device)
    log = LogReplay(
        job.dataset,
        gather,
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


def _online_trainer(
    job: AnyJob, settings: OnlineSettings, loss: Loss, log: LogReplay | None, gather: Gatherer
) -> Trainer:
    assert job.env is not None
    metrics = Metrics()
    online = OnlineReplay(
        Layout.of(job.agent.header.spaces),
        gather,
        capacity=settings.frames,
        copies=settings.envs,
        batch_size=settings.batch_size,
        seed=job.seed_for("frames"),
        device=torch.device(job.plan.device),
    )

    def sample(update: int, frames: int) -> Batch:
        share = offline_share(settings, frames) if log else 0.0
        metrics.add("offline_share", share)
        return mixed(log, online, update, settings.batch_size, share)

    return Trainer(
        loss=loss,
        stepper=Stepper(loss, settings, job.plan, settings.updates, metrics),
        collector=Collector(job.agent, job.env, settings, online, job.seed_for("collection")),
        total_frames=settings.frames,
        updates_due=settings.updates_due,
        sample=sample,
        metrics=metrics,
    )


def _watch(job: AnyJob, trainer: Trainer) -> None:
    settings, collector = job.settings, trainer.collector
    if isinstance(settings, OnlineSettings) and settings.floor:
        assert isinstance(collector, Collector)
        floor = Floor(trainer, settings.floor)
        floor.register(trainer, "floor")
        collector.on_episode.append(floor.saw_episode)
    rewards = job.dataset and job.dataset.statistics
    logbook = Logbook(trainer, max(-rewards.reward_min, rewards.reward_max) if rewards else 0.0)
    logbook.register(trainer, "logbook")
    if isinstance(collector, Collector):
        collector.on_episode.append(logbook.saw_episode)
    if job.env and settings.eval_interval:  # last, since its environment may fail
        Curve(trainer, job.env, settings, job.seed).register(trainer, "curve")
