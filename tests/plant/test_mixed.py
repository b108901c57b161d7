"""A valve in steps of a half beside pumps that must each run for a while."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Dataset
from rlpipe.operations.run import run_pipeline
from rlpipe.pipeline import run_of
from rlpipe.plant.controllers.simple import AgentController
from rlpipe.plant.diagnostics import step_responses
from rlpipe.plant.gym_env import LearnedEnv
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.stretches import Stretches
from rlpipe.policy.agent import load_agent
from rlpipe.policy.network_controller import NetworkController

HOLD, LIFT, RATE = 5, 4.0, 0.3


def logged(rows):
    """A pump is started for no need, which costs. A second one runs only twice."""
    random, table = np.random.default_rng(0), []
    level, setpoint, valve, pumps, held, error = 40.0, 40.0, 50.0, 0, HOLD, 0.0
    for row in range(rows):
        setpoint = random.uniform(35, 45) if row % 40 == 0 else setpoint
        seen, before = level + 0.05 * random.normal(), error
        error = setpoint - seen
        valve = round(2 * (valve + error - before + 0.2 * error)) / 2
        wanted = 2 if 400 <= row % 1400 < 412 else int(random.random() < 0.6)
        step = np.sign(wanted - pumps) * (held >= HOLD)
        pumps, held = pumps + step, 1 if step else held + 1
        table.append([level, setpoint, valve, pumps])
        level += RATE * (0.8 * valve + LIFT * pumps - level)
    return pd.DataFrame(table, columns=["level", "level_sp", "valve", "pumps"])


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pumps")
    logged(2400).to_csv(folder / "log.csv", index=False)
    data = {
        "path": "log.csv",
        "columns": {"observation": ["level", "level_sp"], "action": ["valve", "pumps"]},
        "reward": "-abs(next(level) - level_sp) - 2 * pumps",
    }
    settings = {
        "history": 2,
        "limits": {"valve": {"step": 0.5}, "pumps": {"values": [0, 1, 2], "min_hold": HOLD}},
        "simulator": {"lags": 2, "members": 2, "judges": 2, "steps": 10},
        "pretrain": {"steps": 60},
        "finetune": {"steps": 12, "horizon": 20, "batch_size": 64, "learning_rate": 0.03},
    }
    (folder / "pipeline.yaml").write_text(json.dumps({"name": "pumps", "data": data} | settings))
    return run_pipeline(run_of(load_pipeline(folder / "pipeline.yaml")), until="finetune")


@pytest.fixture(scope="module")
def simulator(result):
    return Fitted.load(Path(result.fit.path), Dataset(Path(result.ingest.path))).for_training


def served(checkpoint, simulator):
    controller = NetworkController(rlpipe.load_policy(checkpoint))
    return simulator.log.decoded(Stretches.of(simulator, 60).run(controller, simulator).frames)


def test_a_value_that_was_hardly_tried_acts_as_its_neighbours_suggest(simulator):
    assert simulator.log.rare.tolist() == [False, False, False, True]
    _, first, second = step_responses(simulator, 20)
    for response in (first, second):
        assert response.changes[:, -1, 0] == pytest.approx([LIFT] * 2, rel=0.05)
    assert simulator.log.rare[second.entry]


def test_the_limits_hold_in_training_and_in_the_judge(result, simulator):
    agent, starts = load_agent(result.pretrain.policy), simulator.starting_rows()[:400:10]
    with torch.no_grad():
        frames = simulator.run(AgentController(agent, agent.actor.tried), starts, 60, encoded=True)
    shortest = []
    for actions in (simulator.log.decoded(frames), served(result.pretrain.policy, simulator)):
        valve, pumps = actions.flatten(0, 1).numpy().transpose(2, 0, 1)
        assert (valve % 0.5 == 0).all()
        assert np.isin(pumps, [0, 1, 2]).all()
        stays = np.concatenate([np.diff(np.flatnonzero(np.diff(row))) for row in pumps])
        shortest.append(stays.min(initial=60))
    assert shortest[0] == HOLD <= shortest[1]


def test_training_learns_to_stop_a_pump_that_only_costs(result, simulator):
    before, after = (
        served(stage.policy, simulator)[..., 1].mean()
        for stage in (result.pretrain, result.finetune)
    )
    assert after < 0.1 < 0.5 < before


def test_the_learned_environment_takes_them(result):
    env = LearnedEnv(result.fit.path, result.ingest.path)
    levels = []
    for pumps in (0, 1):
        env.reset(seed=0)
        levels.append([env.step(np.array([50, pumps]))[0][0] for _ in range(20)][-1])
    assert levels[1] - levels[0] == pytest.approx(LIFT, rel=0.05)
