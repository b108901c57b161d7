"""An objective with no setpoint, from the log of a schedule."""

import sys
from pathlib import Path

import pytest
import yaml
from support.judge import brief_judge

import rlpipe
from rlpipe.data.dataset import Dataset
from rlpipe.plant.description import Description
from rlpipe.plant.plan import Plan
from rlpipe.plant.prediction import filled_in
from rlpipe.plant.stored import Fitted
from rlpipe.spaces.specs import reading_names

DATASETS = Path(__file__).parents[2] / "datasets"
sys.path.append(str(DATASETS))
import building  # noqa: E402


@pytest.fixture(scope="module")
@brief_judge(steps=96)
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("building")
    settings = yaml.safe_load((DATASETS / "building.yaml").read_text())
    settings["data"]["path"] = str(building.write_log(folder / "log.csv", days=56))
    small = {
        "simulator": {"lags": 64, "members": 2, "judges": 2, "steps": 290},
        "pretrain": {"steps": 300},
        "gate": {"margins": {"gain": 1, "delay": 1}},
        "finetune": {"steps": 35, "batch_size": 12, "learning_rate": 0.025},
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
    assert own.cost.mean() < 0.8 * logged.cost.mean()
    assert own.zone_sp[own.hour.between(4, 6)].mean() < 24, "the log never cooled by night"


def test_the_model_knows_what_cooling_by_night_costs(result):
    fitted = Fitted.load(Path(result.fit.path), Dataset(Path(result.ingest.path)))
    true = building.operate(lambda tags, *_: max(building.precool(tags), 21.5), 4, 9)
    observation = fitted.model.log.spaces.observation
    table = true.reindex(columns=[*reading_names(observation), "zone_sp"], fill_value=0.0)
    predicted = filled_in(Plan(table, {}, [(0, building.DAY, len(table))]), fitted)
    night = (true.index > building.DAY) & true.hour.between(1, 7)
    assert predicted.zone_temp[night].to_numpy() == pytest.approx(21.5, abs=0.1)
    assert predicted.power[night].mean() == pytest.approx(true.power[night].mean(), rel=0.2)


def test_the_model_has_an_inner_loop_and_the_report_shows_what_the_action_moves(result):
    assert Description.load(Path(result.fit.path)).training.hinged
    assert result.validate.pid is None
    typical = result.validate.evidence().plant.stretches[0]
    assert [trend.tag for trend in typical.trends] == ["zone_temp", "power", "zone_sp"]
