"""A policy that sees coming setpoints and the clock, in Python, over HTTP and over OPC UA."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from asyncua import ua
from support.cli import rlpipe
from support.connector import connecting
from support.service import Site, heater, heater_plc, stopped, until

from rlpipe import InputError, load_controller
from rlpipe.data.dataset import Dataset

STEPS = 10
READINGS = {"temp": 54.0, "temp_sp": 60.0, "ambient": 20.0, "power": 50.0}
AHEAD = {"temp_sp": [60.0] * STEPS}
NOON = datetime(2026, 1, 7, 11, tzinfo=UTC)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data = {"known_ahead": {"temp_sp": "10min"}, "clock": True, "timezone": "Europe/Berlin"}
    folder = tmp_path_factory.mktemp("ahead")
    heater.write_log(folder / "heater.csv", 3000)
    table = pd.read_csv(folder / "heater.csv")  # From Friday on, so that it has both kinds of day.
    table["timestamp"] = pd.date_range("2025-06-06", periods=len(table), freq="min")
    table.to_csv(folder / "heater.csv", index=False)
    return Site.train(folder, {"first": []}, data=data)


def dataset_of(site, *options):
    return Dataset(Path(rlpipe("ingest", site.file, "--json", *options).json["path"]))


def test_a_controller_works_out_what_ingest_did(trained):
    table, dataset = pd.read_csv(trained.folder / "heater.csv"), dataset_of(trained)
    controller, change = load_controller(trained.policies["first"]), table.temp_sp.diff()
    first, given = int(change[20:].ne(0).idxmax()) - STEPS - 2, []
    run = controller.network.graph.run
    controller.network.graph.run = lambda inputs: given.append(inputs["observation"]) or run(inputs)
    for row in range(first, first + 15):
        ahead = {"temp_sp": table.temp_sp[row + 1 : row + 30]}
        time = datetime.fromisoformat(table.timestamp[row])
        assert controller.step(table.loc[row].to_dict(), ahead=ahead, time=time).status == "ok"
    logged = dataset.table[first - 1 : first + 14, dataset.layout.observation]  # No row 0: `prev`
    assert np.ptp(logged[:, 3:-3], axis=0).all()
    np.testing.assert_allclose(np.vstack(given), logged, atol=1e-5)


@pytest.mark.parametrize(
    ("ahead", "reason"),
    [
        (None, "0 of the 10 coming values of temp_sp"),
        ({"temp_sp": [60] * 9}, "9 of the 10"),
        ({"temp_sp": [60, 60, np.inf, *[60] * 7]}, "no finite value of temp_sp for step 3"),
        ({"temp_sp": [None] * 10}, "no finite value"),
    ],
)
def test_lacking_values_hold_the_action(trained, ahead, reason):
    answer = load_controller(trained.policies["first"]).step(READINGS, ahead=ahead, time=NOON)
    assert (answer.status, answer.action) == ("fallback", {"power": 50})
    assert reason in answer.reason


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ahead": [60] * 10}, "should map"),
        ({"ahead": {"temp_sp": 60}}, "list of numbers"),
        ({"ahead": {"temp_sp": ["60"] * 10}}, "list of numbers"),
        ({"ahead": AHEAD, "time": "noon"}, "should be a datetime"),
        ({"ahead": AHEAD, "time": None}, "A simulation must give its `time`"),
    ],
)
def test_a_wrong_call_is_refused(trained, given, message):
    controller = load_controller(trained.policies["first"])
    assert controller.step(READINGS, ahead=AHEAD).status == "ok"
    with pytest.raises(InputError, match=message):
        controller.step(READINGS, **{"time": NOON} | given)


def test_the_host_takes_them_and_its_log_is_read_beside_the_export(site):
    site.change(data={"missing_values": [-1]})
    site.promote("first")
    controller, plant = load_controller(site.policies["first"]), heater.Plant(1)
    with site.host() as host, httpx.Client(base_url=f"http://{host.address}") as client:

        def step(number, ahead, **more):
            time = NOON + timedelta(minutes=number)
            body = {"readings": plant.readings(), "ahead": ahead, "time": time.isoformat()}
            return client.post("/step", json=body | more), time

        for number in range(12):
            ahead = {"temp_sp": [55 + (number + n) % 7 for n in range(STEPS)]}
            reply, time = step(number, ahead)
            expected = controller.step(plant.readings(), ahead=ahead, time=time).action
            assert reply.json()["status"] == "ok"
            assert reply.json()["action"] == pytest.approx(expected, abs=1e-4)
            plant.step(expected)
        assert "ahead.temp_sp" in step(12, {"temp_sp": 60})[0].json()["error"]
        assert "no finite value" in step(12, {"temp_sp": [-1] * STEPS})[0].json()["reason"]
        answer = step(13, None, own={"power": 33})[0].json()
        assert (answer["action"], answer["mode"]) == ({"power": 33}, "baseline")
        stopped(host)
    assert not [name for name in site.logged() if name.startswith(("ahead", "clock"))]
    before, after = Dataset(site.store.get(site.dataset).path), dataset_of(site)
    assert after.spaces.observation == before.spaces.observation
    assert len(after.table) >= len(before.table) + 10


def test_the_bare_model_is_served_with_every_column(site, hosted):
    site.promote("first")
    signature = load_controller(site.policies["first"]).network.signature
    observation = [54, 60, 20, *[60] * 5, 0, -1, 0]
    arrays = {
        "observation": observation,
        "position": [50],
        "state": np.zeros(signature.state_shape),
    }
    inputs = [
        {"name": name, "shape": [1, *np.shape(a)], "datatype": "FP32", "data": np.ravel(a).tolist()}
        for name, a in arrays.items()
    ]
    with hosted() as client:
        outputs = client.post("/v2/models/heater/infer", json={"inputs": inputs}).json()["outputs"]
    assert outputs[-1]["data"] == [0]


def test_a_probe_with_no_champion_needs_no_coming_values(site, hosted):
    assert rlpipe("probe", site.file, "--start").status == 0
    body = {"readings": READINGS, "own": {"power": 50}, "time": NOON.isoformat()}
    with hosted() as client:
        answer = client.post("/step", json=body).json()
    assert (answer["status"], answer["mode"]) == ("ok", "probe")


def test_the_choice_of_the_clock_follows_the_champion(site):
    """The log is too short for `auto` to choose it."""
    auto = ["--set=data.clock=auto", "--set=simulator={}"]
    assert not dataset_of(site, *auto).spaces.observation.derived.clock
    site.promote("first", onnx=False)
    changed = dataset_of(site, *auto, "--set=data.reward=-abs(temp - temp_sp)")
    assert changed.spaces.observation == dataset_of(site).spaces.observation


def test_the_connector_reads_an_array_and_stands_by_when_it_is_unfit(site):
    with heater_plc.Plc(seed=1, start=NOON.replace(tzinfo=None)) as plc:
        index = plc.loop.post(plc.server.get_namespace_index(heater_plc.NAMESPACE))
        name = ua.NodeId("plan", index)
        node = plc.loop.post(plc.server.nodes.objects.add_variable(name, "plan", [60.0] * STEPS))

        def run(*plans):
            steps = []
            for plan in plans:
                plc.loop.post(node.write_value([float(each) for each in plan]))
                steps += plc.run(1)
            return [step.remote for step in steps]

        site.promote("first")
        site.change(service={"opcua": plc.settings})
        with connecting(site, write=False) as follower:
            until(follower.task.done)
        assert "service.opcua.ahead has no node" in str(follower.task.exception())
        ahead = {"temp_sp": f"nsu={heater_plc.NAMESPACE};s=plan"}
        site.change(service={"opcua": plc.settings | {"ahead": ahead}})
        plc.set("enable", True)
        rising = [55 + np.arange(n, n + STEPS) / 4 for n in range(4)]
        with connecting(site, write=True):
            plc.wait_for_client()
            plc.run(1)
            assert run(*rising) == [True] * 4
            assert run(rising[-1], rising[-1]) == [True, False]
            assert run([60] * 3, *[[60] * STEPS] * 4) == [False] + [True] * 4
    rows = site.logged()
    stale, short = rows["service.reason"].dropna()[:2]
    assert "stale" in stale
    assert "3 of the 10" in short
    controller = load_controller(site.policies["first"])
    for row, plan in zip(rows[:6].to_dict("records"), [[60] * STEPS] * 2 + rising, strict=True):
        stood = row["position.power"]
        time = datetime.fromisoformat(row["service.time"])
        answer = controller.step(row | {"power": stood}, ahead={"temp_sp": plan}, time=time)
    assert row["proposed.power"] == pytest.approx(answer.action["power"], abs=1e-4)
