"""An objective with no setpoint, from the log of a schedule."""

import sys
from pathlib import Path

import pytest
import yaml

import rlpipe
from rlpipe.plant.description import Description

DATASETS = Path(__file__).parents[2] / "datasets"
sys.path.append(str(DATASETS))
import building  # noqa: E402


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("building")
    settings = yaml.safe_load((DATASETS / "building.yaml").read_text())
    settings["data"]["path"] = str(building.write_log(folder / "log.csv", days=56))
    small = {
        "simulator": {"lags": 24, "members": 2, "judges": 2, "steps": 290},
        "pretrain": {"steps": 300},
        "gate": {"margins": {"gain": 1, "delay": 1}},
        "finetune": {"steps": 45, "batch_size": 12, "learning_rate": 0.025},
    }
    return rlpipe.run(settings | small | {"store": str(folder)})


def test_the_policy_cools_before_the_dear_hours_and_saves(result):
    step = rlpipe.load_controller(result.finetune.policy).step
    own = building.operate(
        lambda x, ahead, now: step(x, ahead=ahead, time=now).action["zone_sp"], 5, 9
    )
    logged = building.operate(building.schedule, 5, 9)
    dear = own.price > own.price.min()
    assert own.power[dear].mean() < 0.9 * logged.power[dear].mean()
    assert own.cost.mean() < logged.cost.mean()


def test_the_model_has_corners_and_the_report_shows_what_the_action_moves(result):
    assert Description.load(Path(result.fit.path)).training.hinged
    assert result.validate.pid is None
    typical = result.validate.evidence().plant.stretches[0]
    assert [trend.tag for trend in typical.trends] == ["zone_temp", "power", "zone_sp"]
