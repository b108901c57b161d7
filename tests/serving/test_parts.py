"""Stages and amounts together, in service."""

import itertools

import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe
from support.service import Site, heater

from rlpipe import load_controller
from rlpipe.data.dataset import Dataset
from rlpipe.serving.review import service_record

HOLD = 4


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The heater with a fan of four stages, which the log sets by the room's temperature."""
    folder = tmp_path_factory.mktemp("fans")
    heater.write_log(folder / "heater.csv", 1000)
    log = pd.read_csv(folder / "heater.csv")
    log["ambient"] = np.random.default_rng(0).uniform(10, 30, len(log)).round(2)
    log.assign(fan=(log["ambient"] - 10) // 5.01).to_csv(folder / "heater.csv", index=False)
    columns = {"observation": ["temp", "temp_sp", "ambient"], "action": ["power", "fan"]}
    policies = {"plain": ["history=1"], "deep": ["history=2"], "narrowed": ["limits.fan.min=1"]}
    changes = {
        "data": {"columns": columns, "action_bounds": [[0, 0], [100, 3]]},
        "limits": {"power": {"max": 100}},
        "pretrain": {"steps": 150, "learning_rate": 0.02},
    }
    return Site.train(folder, policies, **changes)


def readings(count):
    random = np.random.default_rng(1)
    for temp, ambient in zip(
        random.normal(55, 0.2, count), random.uniform(10, 30, count), strict=True
    ):
        yield {"temp": temp, "temp_sp": 55, "ambient": ambient}


def runs(values):
    return [len(list(same)) for _, same in itertools.groupby(values)]


def test_values_steps_and_hold_times_outlast_a_hand_over_and_a_swap(site, hosted):
    site.promote("deep")
    site.promote("plain")
    site.change(limits={"fan": {"values": [0, 1, 3], "min_hold": HOLD}, "power": {"step": 0.5}})
    own = [0] * 5 + [2] * 5 + [1] * 2  # The plant's controller switches just before it hands over.
    applied, answers = [{"power": 50.0, "fan": 0}], []
    with hosted() as client:
        for number, each in enumerate(readings(100)):
            if number >= 20 and number % 7 == 0:
                site.registry.rollback(1 + number % 2)
                client.follow()
            lost = {"temp": None} if number % 11 == 5 else {}
            shadow = {"applied": {"power": 50.0, "fan": own[number]}} if number < len(own) else {}
            answer = client.post("/step", json={"readings": each | lost | applied[-1]} | shadow)
            answers.append(answer.json())
            applied.append(shadow.get("applied", answers[-1]["action"]))
    fans = [each["fan"] for each in applied]
    assert {each["version"] for each in answers} == {1, 2}
    assert {repr(fan) for fan in fans[1 + len(own) :]} == {"0", "1", "3"}
    assert min(runs(fans)[:-1]) == HOLD
    assert all(each["power"] % 0.5 == 0 for each in applied)

    shadow = service_record(site.settings, site.store).shadow
    assert [each.discrete for each in shadow.actions] == [False, True]
    assert site.logged()["fan"].tolist() == fans[1:]
    learned = rlpipe("ingest", site.file, "--json", "--set=limits={}").json
    assert Dataset(site.folder / learned["path"]).spaces.action.parts[1].values == (0, 1, 2, 3)


def test_a_part_that_is_first_seen_waits_out_its_hold_time(site, hosted):
    site.promote("plain")
    site.change(limits={"fan": {"min_hold": HOLD}})
    with hosted() as client:
        warm = {"temp": 55, "temp_sp": 55, "ambient": 29.5, "power": 50, "fan": 0}
        fans = [
            client.post("/step", json={"readings": warm}).json()["action"]["fan"] for _ in "1234"
        ]
        refusal = client.post("/step", json={"readings": warm | {"fan": 0.5}})
    assert fans == [0, 0, 0, 3]
    assert (refusal.status_code, "'fan'" in refusal.text) == (422, True)


def test_a_champion_keeps_its_own_limits_where_the_file_has_wider_ones(site, hosted):
    site.promote("narrowed")
    site.change(limits={"fan": {"values": [0, 3]}})
    with hosted() as client:
        cold = {"temp": 55, "temp_sp": 55, "ambient": 11, "power": 50, "fan": 2}
        assert client.post("/step", json={"readings": cold}).json()["action"]["fan"] == 3


def test_a_controller_answers_each_part_in_its_own_type(site):
    controller = load_controller(site.policies["narrowed"])
    answer = controller.step({"temp": 55, "temp_sp": 55, "ambient": 11, "power": 50, "fan": False})
    assert (answer.status, type(answer.action["power"]), repr(answer.action["fan"])) == (
        "ok",
        float,
        "1",
    )
    assert controller.for_env(answer.action).tolist() == pytest.approx([*answer.action.values()])
