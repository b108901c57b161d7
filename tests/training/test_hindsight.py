import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.reach import NEAR, STEPS, Reach, random_steps, reach_pipeline
from support.training import Toy

import rlpipe
from rlpipe.data.dataset import Layout
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.training.experience.hindsight import Goals, Hindsight, find_goals


def reached(policy):
    env, count = Reach(), 0
    for seed in range(1000, 1040):
        seen, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            seen, reward, *_ = env.step(policy(seen))
        count += reward
    return count / 40


def test_a_random_log_teaches_to_reach_goals_only_in_hindsight(tmp_path):
    shares = [
        reached(rlpipe.load_policy(toy.pretrain().policy))
        for share in (0.5, 0)
        for toy in [Toy(tmp_path, pipeline=reach_pipeline, pretrain={"hindsight": share})]
    ]
    assert shares[0] > 0.8
    assert shares[1] < 0.3


def test_collected_frames_are_relabelled_too(tmp_path):
    finetune = {"frames": 240, "offline_fraction": 0, "final_offline_fraction": 0}
    finetune |= {"updates_per_frame": 0.01, "eval_interval": 0, "n_step": 1, "offline_floor": 0}
    toy = Toy(tmp_path, pipeline=reach_pipeline, finetune=finetune)
    with toy.trainer("finetune") as trainer:
        trainer.train()
        replay = trainer.collector.replay
        rewarded = (replay.block(1000, 256).reward > 0).float().mean()
    assert rewarded > 0.08 > 2 * replay.rows()[:, replay.layout.reward].mean()


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [({"batched": False}, "cannot score a batch"), ({"bonus": 1}, "logged reward on only 0%")],
)
def test_a_score_that_cannot_be_trusted_is_named_and_not_used(tmp_path, caplog, kwargs, cause):
    with Toy(tmp_path, pipeline=reach_pipeline, kwargs=kwargs).trainer("pretrain") as trainer:
        assert find_goals(trainer.loss_module.job) is None
    assert cause in caplog.text


def test_a_reward_formula_scores_other_setpoints(tmp_path):
    steps = random_steps()
    table = pd.DataFrame(steps["observations"], columns=["x", "y", "x_goal", "y_goal"])
    table[["u", "v"]], table["run"] = steps["actions"], np.arange(len(table)) // STEPS
    table.to_csv(tmp_path / "log.csv", index=False)
    columns = {
        "observation": ["x", "y", "x_goal", "y_goal"],
        "action": ["u", "v"],
        "episode": "run",
    }
    reward = f"((next(x) - x_goal) ** 2 + (next(y) - y_goal) ** 2 < {NEAR**2}) - 0.01 * u ** 2"
    data = {"path": "log.csv", "columns": columns, "reward": reward, "action_bounds": [-1, 1]}
    toy = Toy(tmp_path, pipeline=reach_pipeline, env=None, simulator=None, data=data)
    policy = rlpipe.load_policy(toy.pretrain().policy)
    assert reached(lambda seen: policy(np.concatenate(list(seen.values())))) > 0.8


@given(
    lengths=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=3),
    steps=st.integers(1, 4),
)
def test_a_goal_is_what_the_same_episode_reached_later(lengths, steps):
    """Each copy of the environment has a list of episodes, and the copies take turns."""
    layout = Layout.of(Spaces(observation=ObservationSpec.vector(2), action=Action.box((0,), (1,))))
    copies = [
        [
            [at := 1000 * copy + 100 * number + t, -1, at + 1, -1, 0, 0, 0, t == length - 1]
            for number, length in enumerate(episodes)
            for t in range(length)
        ]
        for copy, episodes in enumerate(lengths)
    ]
    table = torch.tensor(list(zip(*copies, strict=False)), dtype=torch.float32).flatten(0, 1)
    goals = Goals([0], [1], lambda rows: np.float32(rows[:, 2] == rows[:, 1]))
    short, starts = Hindsight(goals, layout, 1, steps)(
        table, torch.arange(len(table)), len(lengths), [0]
    )
    for row, episode in zip(table.tolist(), short.view(len(starts), steps, -1), strict=True):
        later = [at for at in table[:, 2].tolist() if at > row[0] and at // 100 == row[0] // 100]
        counted = episode[: int(episode[:, layout.last].argmax()) + 1]
        assert counted[:, 2].tolist() == later[:steps]
        (goal,) = set(counted[:, [1, 3]].flatten().tolist())
        assert goal in later
        assert torch.equal(counted[:, layout.reward] > 0, counted[:, 2] == goal)
