"""A store reuses a stage until its revision rises, so a change to its results must raise that."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.training import Toy

import rlpipe
from rlpipe.stages import finetune, pretrain

RECORDED = Path(__file__).with_name("revisions.json")
OBSERVATIONS = np.array([[990.0, 0.0], [997.5, 0.3], [1004.0, 0.9]])


def actions_after(folder, recipe, **changes):
    """By stage. Runs are short, as another processor adds in another order and errors grow."""
    tuning = {"frames": 120, "eval_interval": 0, "critic_warmup": 10, "average_rate": 0.05}
    sections = {"pretrain": {"steps": 40, "eval_interval": 0}, "finetune": tuning | changes}
    # Returns are below the log's, so that its share meets its floor.
    toy = Toy(folder, recipe=recipe, env={"kwargs": {"bonus": -1}}, **sections)
    start = toy.pretrain().policy
    with toy.trainer("finetune", start) as trainer:
        trainer.train()
    loss = trainer.loss_module  # The guard might publish the start, whatever the learner did.
    loss.save(folder / "learner", loss.agent.state_dict(), 0)
    policies = {pretrain: start, finetune: folder / "learner"}
    return {
        stage: (rlpipe.load_policy(policy)(OBSERVATIONS) / [50, 1]).ravel().tolist()
        for stage, policy in policies.items()
    }


@pytest.mark.parametrize("recipe", ["auto", "guarded", "rebrac"])
def test_results_change_only_with_the_revision(tmp_path, recipe):
    recorded = json.loads(RECORDED.read_text())
    for stage, actions in actions_after(tmp_path, recipe).items():
        key = f"{stage.__name__} at revision {stage.REVISION}, {recipe}"
        assert actions == pytest.approx(recorded.get(key, []), abs=1e-3), (
            f"If a release had this revision, raise {stage.__name__}.REVISION. Then record "
            f"{np.round(actions, 5).tolist()} for it in {RECORDED.name}."
        )
