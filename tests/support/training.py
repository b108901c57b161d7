"""Short ways to a trainer, or to a stage's result, on the toy task."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from support.toy import tiny_pipeline

from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Dataset
from rlpipe.envs.rollout import run_episodes
from rlpipe.policy.network_controller import NetworkController
from rlpipe.policy.policy import load_policy
from rlpipe.stages.base import Run
from rlpipe.stages.finetune import finetune
from rlpipe.stages.fit import fit
from rlpipe.stages.ingest import ingest
from rlpipe.stages.pretrain import pretrain
from rlpipe.store.store import open_store
from rlpipe.training.handoff import Inputs


def episodes_of(policy, env, seeds, **options):
    return run_episodes(NetworkController(policy), policy.spaces, env, seeds, **options)


class Toy:
    def __init__(self, folder, progress=None, pipeline=tiny_pipeline, **sections):
        file = pipeline(folder, **sections)
        settings = load_pipeline(file)
        # The toy's advantages are small, so IQL needs sharper weights than its default.
        stages = {"pretrain": settings.pretrain, "finetune": settings.finetune}
        sharper = [f"{name}.beta=3" for name, s in stages.items() if getattr(s, "beta", 0) is None]
        self.settings = load_pipeline(file, sharper) if sharper else settings
        store = open_store(self.settings.resolve(self.settings.store))
        self.run = Run(self.settings, store, progress) if progress else Run(self.settings, store)
        self.artifact = ingest(self.run).artifact
        self.dataset = Dataset(self.artifact.path)

    def pretrain(self):
        return pretrain(self.run, self.artifact)

    def finetune(self, start=None):
        if start is None and self.settings.pretrain:
            start = self.pretrain().checkpoint
        simulator = (
            fit(self.run, self.artifact).artifact if self.settings.learns_simulator else None
        )
        return finetune(self.run, self.artifact, start, simulator)

    @contextmanager
    def trainer(self, stage, start=None):
        section = getattr(self.settings, stage)
        trainer = self.run.kind.trainer(section, Inputs(self.artifact.path, start and Path(start)))
        with trainer.context:
            yield trainer

    def score(self, policy):
        played = episodes_of(load_policy(policy), self.settings.env, range(1, 61, 2))
        return np.mean([episode.total for episode in played])


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def metric(result, name):
    rows = [line.split(",") for line in (Path(result.path) / "metrics.csv").read_text().split()]
    return [float(value) for _, key, value in rows if key == name]


def stop_at(step):
    """A progress callback that sends this process SIGTERM, once."""
    left = [step]

    def progress(task, done, total, note=""):
        if task in ("pretrain", "finetune") and left and done >= left[0]:
            left.clear()
            os.kill(os.getpid(), signal.SIGTERM)

    return progress
