"""From a section of the pipeline file to its algorithm's trainer."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.stage import OfflineSettings, OnlineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.envs.code import network_factory
from rlpipe.policy.agent import Agent, load_agent
from rlpipe.policy.header import Header
from rlpipe.seeds import derive_seed
from rlpipe.training.compute.plan import ResolvedRuntime, make_plan
from rlpipe.training.handoff import not_handed_over, taken_over
from rlpipe.training.hooks.listed import add_listed_hooks
from rlpipe.training.job import Job
from rlpipe.training.trainer import Trainer


@dataclass(frozen=True)
class Learners:
    agent: type[Agent]
    package: str
    """It has a module for each algorithm, with a `make_trainer(job)`."""


@contextlib.contextmanager
def trainer_for(
    learners: Learners,
    settings: EpisodicPipeline,
    section: OfflineSettings | OnlineSettings,
    dataset: Dataset,
    header: Header,
    start: Path | None,
    recorded: ResolvedRuntime | None,
) -> Iterator[Trainer]:
    runtime = settings.runtime
    if header.network.factory:  # our kernels compute our own layers only
        runtime = runtime.model_copy(update={"kernel": "blas", "precision": "float32"})
    plan = make_plan(
        runtime,
        header.network,
        rows=section.critic_rows,
        updates=section.updates,
        recorded=recorded,
    )
    factory = network_factory(settings.network)
    # First, as it checks the header's sizes.
    earlier = load_agent(start, factory, learners.agent) if start else None
    with plan.applied(derive_seed(settings.seed, section.stage, "torch")):
        agent = learners.agent(taken_over(header, section, dataset), factory)
        if earlier:
            agent.load_state_dict(earlier.state_dict())
        job = Job(
            settings=section,
            agent=agent.to(plan.device),
            handed_over=header,
            pretrained=start is not None,
            dataset=dataset if len(dataset.table) else None,
            env=settings.env,
            plan=plan,
            seed=settings.seed,
            holdout=settings.holdout,
        )
        algorithm = importlib.import_module(f"{learners.package}.{section.algorithm}")
        trainer: Trainer = algorithm.make_trainer(job)
        trainer.warnings += not_handed_over(earlier.header, section) if earlier else []
        add_listed_hooks(trainer, section, settings.env, settings.seed)
        yield trainer
