"""A stage's trainer, for callers who drive it themselves."""

from pathlib import Path
from uuid import uuid4

from rlpipe.errors import InputError
from rlpipe.operations.single import stage_named
from rlpipe.pipeline import given_policy, named_policy
from rlpipe.stages.base import Run
from rlpipe.stages.finetune import uses_simulator
from rlpipe.stages.fit import fit
from rlpipe.stages.ingest import ingest
from rlpipe.stages.training import section_of
from rlpipe.training.hooks.loggers import add_loggers
from rlpipe.training.inputs import Inputs
from rlpipe.training.trainer import Trainer


def make_trainer(run: Run, stage: str, start: str | Path | None) -> Trainer:
    if stage not in ("pretrain", "finetune"):
        raise InputError(f"`stage` should be pretrain or finetune, not {stage!r}.")
    section = section_of(run, stage_named(run, stage).name)
    policy = named_policy(run, str(start)) if start else None
    if policy is None and stage == "finetune":
        policy = given_policy(run)[0]
    dataset = ingest(run).artifact
    simulator = (
        fit(run, dataset).artifact.path if stage == "finetune" and uses_simulator(run) else None
    )
    trainer = run.kind.trainer(
        section, Inputs(dataset.path, policy.path if policy else None, simulator)
    )
    trainer.optimization_stepper.expect_changes()
    add_loggers(trainer, run.settings.loggers, run.settings.name, f"{stage}-{uuid4().hex[:20]}")
    return trainer
