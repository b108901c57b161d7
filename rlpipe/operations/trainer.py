"""A stage's trainer, for callers who drive it themselves."""

from pathlib import Path

from rlpipe.errors import InputError
from rlpipe.pipeline import named_policy, route_of
from rlpipe.stages import finetune, pretrain
from rlpipe.stages.base import Run
from rlpipe.stages.ingest import ingest
from rlpipe.stages.learn import free_trainer
from rlpipe.training.trainer import Trainer


def make_trainer(run: Run, stage: str, start: str | Path | None) -> Trainer:
    if stage not in ("pretrain", "finetune"):
        raise InputError(f"`stage` should be pretrain or finetune, not {stage!r}.")
    section = (pretrain if stage == "pretrain" else finetune).section_of(run)
    policy = named_policy(run, str(start)) if start else None
    if policy is None and stage == "finetune":
        policy = route_of(run).start
    return free_trainer(run, section, ingest(run).artifact.path, policy.path if policy else None)
