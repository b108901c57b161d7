"""What can be known of the GPU's path without a GPU.

Tensors on torch's `meta` device hold no values. So reading one fails, as does mixing one with a
tensor that was left on the CPU.
"""

import numpy as np
import pytest
import torch
from support.relay import relay_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy

from rlpipe.training.compute import plan

ROLLOUT = {"rollout": 50, "epochs": 3}
FOR_BOTH = [
    ("pretrain", {"algorithm": "iql"}),
    ("pretrain", {"algorithm": "cql", "calibrated": True}),
    ("finetune", {"algorithm": "sac", "target_critics": 1, "critic_warmup": 0}),
    ("finetune", {"algorithm": "cql"}),
    ("finetune", {"algorithm": "ppo", "proximal_rate": 0.1, **ROLLOUT}),
    ("finetune", {"algorithm": "a2c", **ROLLOUT}),
    ("finetune", {"algorithm": "reinforce", **ROLLOUT}),
]


@pytest.mark.parametrize(
    ("pipeline", "stage", "section"),
    [
        *[(pipeline, *each) for pipeline in (tiny_pipeline, doors_pipeline) for each in FOR_BOTH],
        (tiny_pipeline, "pretrain", {"algorithm": "td3_bc"}),
        (tiny_pipeline, "finetune", {"algorithm": "td3", "critic_warmup": 0}),
        (tiny_pipeline, "finetune", {"algorithm": "ddpg", "critic_warmup": 0}),
        (doors_pipeline, "finetune", {"algorithm": "dqn"}),
        (relay_pipeline, "pretrain", {}),
        (relay_pipeline, "finetune", {}),
    ],
)
def test_updates_stay_on_the_device(tmp_path, monkeypatch, pipeline, stage, section):
    sections = {"pretrain": {"steps": 1, "eval_interval": 0}, stage: section}
    toy = Toy(tmp_path, pipeline=pipeline, **sections)
    start = toy.pretrain().policy if stage == "finetune" else None
    monkeypatch.setattr(plan, "_device", lambda *_: "meta")
    with monkeypatch.context() as while_building:
        for reader in ("item", "__float__"):
            while_building.setattr(torch.Tensor, reader, lambda _: 0.5)
        with toy.trainer(stage, start) as trainer:
            stepper = trainer.optimization_stepper
    if stage == "finetune":
        replay = trainer.collector.replay
        replay.extend(np.zeros((50, replay.notes.width), np.float32))
    for _ in range(3):
        batch = trainer._draw()
        assert all(field.is_meta for field in batch.values())
        stepper.step(trainer, batch)
    assert stepper.updates == 3
