"""The usual source of batches: the log or, in fine-tuning, the log and the collected frames."""

import math
from typing import Any

import torch

from rlpipe.config.algorithms import OnPolicySettings
from rlpipe.config.stage import OfflineSettings, OffPolicySettings, OnlineSettings
from rlpipe.data.dataset import Layout
from rlpipe.data.image_store import ImageStore
from rlpipe.plant.log import first_judged_row
from rlpipe.training.experience.batch import BatchBuilder
from rlpipe.training.experience.collector import Collector
from rlpipe.training.experience.driver import BatchSource, Learner, Ticks
from rlpipe.training.experience.frames import has_masks, layout_of
from rlpipe.training.experience.hindsight import Goals, Hindsight, find_goals
from rlpipe.training.experience.replay import Batches, LogReplay, OnlineReplay, returns_to_go
from rlpipe.training.job import AnyJob, Job
from rlpipe.training.metrics import Metrics
from rlpipe.training.schedules import offline_share

_LEVEL_ROWS = 8192


def replay_source(loss: Learner, metrics: Metrics) -> BatchSource:
    job, settings = loss.job, loss.job.settings
    assert isinstance(settings, OfflineSettings | OffPolicySettings)
    goals = find_goals(job) if settings.hindsight else None
    log = log_replay(job, settings.n_step, loss.needs_returns, goals)
    if isinstance(settings, OfflineSettings):
        logged = Batches(settings.batch_size, log, None)
        return BatchSource(make_ticks(job), lambda update, _: logged(update, 1))
    collector = make_collector(loss, settings.n_step, goals)
    mixed = Batches(settings.batch_size, log, collector.replay)

    def sample(update: int, frames: int) -> Any:
        share = offline_share(settings, frames, collector.standing.below_log) if log else 0.0
        metrics.add("offline_share", share)
        batch = mixed(update, share)
        return loss.priorities.weighted(batch) if loss.priorities else batch

    return BatchSource(collector, sample)


def make_ticks(job: AnyJob) -> Ticks:
    """For a stage that collects nothing. They end wherever the curve or a hook is due."""
    settings = job.settings
    intervals = [getattr(hook, "interval", 0) for hook in settings.hooks]
    return Ticks(math.gcd(settings.eval_interval if job.env else 0, *intervals), settings.ticks)


def learned_until(job: AnyJob) -> int | None:
    """The first row of the log that is kept for a learned simulator's judge, if it has one."""
    judged = getattr(job.pipeline, "simulator", None) and job.pipeline.env is None
    return first_judged_row(job.dataset) if judged and job.dataset else None


def _builder(
    job: Job[Any], layout: Layout, n_step: int, images: ImageStore | None, goals: Goals | None
) -> BatchBuilder:
    agent, shift = job.agent, job.pipeline.image_settings.shift
    on_policy = isinstance(job.settings, OnPolicySettings)
    relabel = Hindsight(goals, layout, job.settings.hindsight, n_step) if goals else None
    gamma = agent.header.gamma
    return BatchBuilder(layout, agent.scaler, gamma, n_step, images, shift, on_policy, relabel)


def log_replay(
    job: AnyJob, n_step: int, needs_returns: bool = False, goals: Goals | None = None
) -> LogReplay | None:
    """Also starts a new agent's values at the log's level."""
    if job.dataset is None:
        return None
    agent, device, end = job.agent, torch.device(job.runtime.device), learned_until(job)
    log = LogReplay(
        job.dataset,
        _builder(job, job.dataset.layout, n_step, job.dataset.images, goals),
        seed=job.seed_for("log"),
        device=device,
        holdout=job.pipeline.holdout,
        end=end,
        smoothing=getattr(job.settings, "smoothing", 1),
    )
    if needs_returns:
        returns = returns_to_go(job.dataset, agent.header.gamma, agent.scaler, end)
        log.returns = torch.from_numpy(returns * agent.scaler.reward_scale).to(device)
    if not job.pretrained:
        block = log.block(0, job.settings.batch_size if job.dataset.images else _LEVEL_ROWS)
        agent.start_values_at(float(block.reward.mean() / (1 - block.discount.mean())))
    return log


def make_collector(loss: Learner, n_step: int, goals: Goals | None = None) -> Collector:
    job, settings, agent = loss.job, loss.job.settings, loss.agent
    assert job.env is not None
    assert isinstance(settings, OnlineSettings)
    layout = layout_of(agent.header.spaces)
    frames = OnlineReplay(
        layout,
        _builder(job, layout, n_step, ImageStore.of(agent.header.spaces.observation), goals),
        capacity=settings.frames,
        copies=settings.envs,
        seed=job.seed_for("frames"),
        window=getattr(settings, "replay_capacity", None),
        priorities=loss.priorities,
        device=torch.device(job.runtime.device),
    )
    loss.saw_masks = lambda: agent.discrete and has_masks(frames.rows(), layout)
    return Collector(loss, job.env, settings, frames, job.seed_for("collection"))
