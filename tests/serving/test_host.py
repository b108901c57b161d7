import json
import math
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support.cli import rlpipe
from support.contest import write_policy
from support.s3 import bucket, s3_server  # noqa: F401
from support.service import MAX_MOVE, heater, stopped, until
from support.warm import warm  # noqa: F401

from rlpipe import load_controller, load_policy
from rlpipe.serving.requests import MOST_BYTES
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.store.documents import checksum

READINGS = {"temp": 54.0, "temp_sp": 60.0, "ambient": 20.0, "power": 50.0}
TOKEN = "a token of some length"
INFER = "/v2/models/heater/infer"


def step(client, readings=READINGS, **more):
    answer = client.post("/step", json={"unit": "a", "readings": readings} | more)
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_each_unit_has_the_history_of_a_controller_of_its_own(site, hosted):
    site.promote("first")
    plants = {"a": heater.Plant(1), "b": heater.Plant(2)}
    controllers = {unit: load_controller(site.policies["first"]) for unit in plants}
    with hosted() as client:
        for number in range(12):
            for unit, plant in plants.items():
                if reset := (number, unit) == (6, "b"):
                    controllers[unit].reset()
                answer = step(client, plant.readings(), unit=unit, reset=reset)
                action = pytest.approx(controllers[unit].step(plant.readings()).action, abs=1e-4)
                about = {"status": "ok", "reason": None, "mode": "policy", "version": 1}
                assert answer == {"action": action, **about}
                plant.step(answer["action"])


@pytest.mark.parametrize("lost", [{"temp": None}, {"temp": math.nan}, {"temp": 1e300}, {}])
def test_a_lost_reading_holds_the_action(site, hosted, lost):
    site.promote("first")
    body = json.dumps({"readings": {"temp_sp": 60, "ambient": 20, "power": 41.5} | lost})
    with hosted() as client:
        answer = client.post("/step", content=body).json()
    assert (answer["status"], answer["action"]) == ("fallback", {"power": 41.5})
    assert "temp" in answer["reason"]


BAD = [
    ("readings.temp", {"readings": READINGS | {"temp": "54"}, "reset": True}),
    ("readings.temp", {"readings": READINGS | {"temp": [54]}}),
    ("readings.power", {"readings": READINGS | {"power": 10**400}}),
    ("readings.tmep", {"readings": {"tmep": 54, "temp_sp": 60, "ambient": 20}}),
    ("readings", {"readings": [1, 2]}),
    ("readings", {"readings": "hot"}),
    ("readings", {}),
    ("unit", {"readings": READINGS, "unit": "u" * 101}),
    ("rest", {"readings": READINGS, "rest": True}),
    ("applied", {"readings": READINGS, "applied": {"valve": 3}}),
    ("time", {"readings": READINGS, "time": "9999-12-31T23:59:59-12:00"}),
]


def test_a_bad_request_names_its_field_and_harms_no_history(site, hosted):
    site.promote("first")
    with hosted() as client:
        for number, (field, body) in enumerate(BAD):
            refusal = client.post("/step", json={"unit": "a"} | body)
            assert refusal.status_code == 422
            assert refusal.json()["error"].startswith(f"{field}: ")
            readings = {"temp": 50.0 + number**1.5 / 4, "temp_sp": 60, "ambient": 20}
            readings |= {} if number else {"power": 50}
            assert step(client, readings) == step(client, readings, unit="spared")
        assert client.post("/step", content=b'{"unit": ').json()["error"].startswith("body: ")
        assert client.post("/step", content=b"[" * 100_000).status_code == 422
        assert client.post("/step", content=b" " * (MOST_BYTES + 1)).status_code == 413
        assert client.post("/step", content=iter([b" " * MOST_BYTES] * 2)).status_code == 413


ANY = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def test_no_request_gives_a_server_error_or_an_action_that_is_not_finite(site, hosted):
    site.promote("first")
    tensor = {"name": "observation", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([*READINGS, "action"]), st.sampled_from([*tensor, "parameters"]), ANY)
    def ask(tag, field, value):
        answer = client.post("/step", content=json.dumps({"readings": READINGS | {tag: value}}))
        assert answer.status_code == 422 or 0 <= answer.json()["action"]["power"] <= 100
        answer = client.post(INFER, content=json.dumps({"inputs": [tensor | {field: value}]}))
        assert answer.status_code == 400 or 0 <= answer.json()["outputs"][0]["data"][0] <= 100

    with hosted() as client:
        ask()


def test_units_are_limited_and_silent_ones_are_forgotten(site, hosted, monkeypatch):
    site.promote("first")
    site.change(service={"max_units": 2})
    with hosted() as client:
        fresh = step(client)
        step(client, READINGS | {"temp": 40}, unit="b")
        refusal = client.post("/step", json={"unit": "c", "readings": READINGS})
        assert (refusal.status_code, refusal.json()["error"][:5]) == (429, "unit:")
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 91)  # A step was missed.
        assert step(client, unit="c") == step(client, unit="b") == fresh


def test_promotions_and_rollbacks_are_followed_with_no_bump(site, hosted):
    controller = load_controller(site.policies["first"])
    readings = [{"temp": 50.0 + n, "temp_sp": 60, "ambient": 20} for n in range(9)]
    with hosted() as client:
        assert client.get("/v2/health/live").status_code == 200
        assert client.get("/v2/health/ready").status_code == 503
        site.promote("first")
        changes = {3: lambda: site.promote("second"), 6: site.registry.rollback}
        powers = [12.0]
        for number, now in enumerate([readings[0] | {"power": 12}, *readings[1:]]):
            if number in changes:
                changes[number]()
                name = "second" if number == 3 else "first"
                controller.swap(load_policy(site.policies[name]))
            client.follow()
            answer = step(client, now)
            assert answer["version"] == (2 if 3 <= number < 6 else 1)
            assert answer["action"] == pytest.approx(controller.step(now).action, abs=1e-4)
            powers.append(answer["action"]["power"])
        assert np.abs(np.diff(powers)).max() <= MAX_MOVE
        site.registry.rollback("baseline")
        client.follow()
        refusal = client.post("/step", json={"readings": READINGS})
        assert (refusal.status_code, client.get("/health").status_code) == (503, 503)


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


@pytest.mark.parametrize("damage", ["onnx", "pointer", "no pointer", "newer", "other policy"])
def test_a_damaged_champion_is_never_loaded(site, hosted, damage):
    site.promote("first")
    folder = site.folder / "runs" / "heater"
    before = json.loads((pointer := folder / "champion.json").read_text())
    with hosted() as client:
        site.promote("second")
        now = json.loads(pointer.read_text())
        if damage == "onnx":
            (folder / now["files"]["onnx"]).write_bytes(b"scratched")
        elif damage == "no pointer":
            pointer.unlink()
        elif damage == "pointer":
            pointer.write_text('{"format": 1, "ver')
        else:
            mixed = {"files": before["files"], "checksums": before["checksums"] | {"policy": "0"}}
            pointer.write_text(json.dumps(now | ({"format": 2} if damage == "newer" else mixed)))
        client.follow()
        assert step(client)["version"] == 1
        found = metrics(client)
        assert found["rlpipe_champion_behind",] == found["rlpipe_steps_total", "ok"] == 1
        site.registry.repair()
        until(lambda: client.follow() or step(client)["version"] == 2)
        assert metrics(client)["rlpipe_champion_behind",] == 0


@pytest.mark.usefixtures("warm")
def test_a_champion_on_s3_is_followed(site, hosted, bucket):  # noqa: F811
    site.change(store=bucket)
    site.promote("first", onnx=False)
    with hosted() as client:
        assert step(client)["version"] == 1
        for version, change in [(2, lambda: site.promote("second")), (1, site.registry.rollback)]:
            change()
            client.follow()
            assert step(client)["version"] == version


def test_only_loopback_does_without_a_token(site, hosted, monkeypatch):
    monkeypatch.delenv("RLPIPE_TOKEN", raising=False)
    monkeypatch.setattr("rlpipe.serving.host.listen", lambda *_: pytest.fail("it would listen"))
    for address in ("0.0.0.0", "::", "", "plant.example"):
        outcome = rlpipe("host", site.file, f"--host={address}")
        assert (outcome.status, "RLPIPE_TOKEN" in outcome.err) == (2, True)
    site.promote("first")
    with hosted() as client:
        from_a_page = client.post("/step", json={}, headers={"Origin": "http://localhost:3000"})
        assert from_a_page.status_code == 403
    with hosted(TOKEN) as client:
        assert client.get("/health").status_code == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}):
            assert client.post("/step", json={}, headers=headers).status_code == 401
            assert client.get("/metrics", headers=headers).status_code == 401
            assert client.post(INFER, json={}, headers=headers).status_code == 401
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        assert step(client)["status"] == "ok"


def test_the_protocol_carries_a_history_as_state(site, hosted):
    site.promote("first")
    controller, inputs = load_controller(site.policies["first"]), []
    with hosted() as client:
        for temp in (50, 53, 51):
            seen = {"name": "observation", "datatype": "FP64", "shape": [1, 3]}
            body = {"id": "7", "inputs": [seen | {"data": [[temp, 60, 20]]}, *inputs]}
            answer = client.post(INFER, json=body).json()
            outputs = {output["name"]: output for output in answer["outputs"]}
            inputs = [outputs["next_state"] | {"name": "state"}]
            assert outputs["status"]["data"] == [temp == 50], "a first step needs a position"
            expected = controller.step([temp, 60, 20]).action
            assert outputs["action"]["data"] == pytest.approx([expected["power"]], abs=1e-4)
        assert (answer["id"], answer["model_version"]) == ("7", "1")
        assert client.post("/v2/models/heater/versions/2/infer", json=body).status_code == 404
        assert client.get("/v2/models/other").status_code == 404


def test_discrete_actions_are_whole_choices(site, hosted):
    spaces = Spaces(observation=ObservationSpec.vector(1), action=Action.choice(2))
    site.policies = {"choosing": write_policy(site.folder / "choosing.safetensors", 1, spaces)}
    site.promote("choosing")
    with hosted() as client:
        assert [*step(client, [1])["action"].values(), *step(client, [-1])["action"].values()] == [
            0,
            1,
        ]
        (name,) = step(client, [1])["action"]
        for wrong in ({"applied": {name: 2}}, {"readings": {"observation": [1], name: 0.5}}):
            assert client.post("/step", json={"readings": [1]} | wrong).status_code == 422


def test_the_real_server(site):
    """A champion with no export, a stock client, swaps under load, and nothing heavy imported."""
    site.promote("plain", onnx=False)
    site.change(limits={"power": {"max": 100}})
    observations = np.random.default_rng(0).normal([55, 55, 20], 8, (50, 3)).astype(np.float32)
    with site.host(python=["-X", "importtime"]) as host:
        client = triton.InferenceServerClient(host.address)
        assert client.is_server_ready()
        assert client.is_model_ready("heater")
        assert client.get_server_metadata()["name"] == "rlpipe"
        assert client.get_model_metadata("heater")["inputs"][0]["shape"] == [-1, 3]
        for binary in (True, False):
            tensor = triton.InferInput("observation", [50, 3], "FP32")
            tensor.set_data_from_numpy(observations, binary_data=binary)
            actions = client.infer("heater", [tensor]).as_numpy("action")
            assert actions == pytest.approx(load_policy(site.policies["plain"])(observations), 1e-5)
        tensor.set_data_from_numpy(observations * np.nan)
        with pytest.raises(triton.InferenceServerException, match=r"inputs\.observation"):
            client.infer("heater", [tensor])

        with socket.create_connection(("127.0.0.1", int(host.address.split(":")[1]))) as endless:
            endless.sendall(b"POST /step HTTP/1.1\r\nX: " + b"x" * 70_000)
            assert endless.recv(100).startswith(b"HTTP/1.1 400")

        seen, done = [], []

        def ask(unit):
            with httpx.Client(base_url=f"http://{host.address}", trust_env=False) as own:
                while not done:
                    seen.append(step(own, unit=unit, reset=True)["version"])

        with ThreadPoolExecutor() as pool:
            askers = [pool.submit(ask, unit) for unit in "ab"]
            try:
                site.promote("second")
                site.promote("first")
                for version in (2, 3, 2, 3):
                    site.registry.rollback(version)
                    until(lambda v=version: seen[-1:] == [v] or any(a.done() for a in askers))
            finally:
                done.append(True)
        assert [asker.exception() for asker in askers] == [None, None]
        assert stopped(host)["logged"] == len(seen) == len(site.logged())
        imported = {line.rpartition("|")[2].strip() for line in host.said().splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"torch", "prefect", "pandas", "gymnasium"}


def test_an_export_of_the_first_release_is_served(site, hosted):
    tests, store = Path(__file__).parents[1], site.folder / "old"
    shutil.copytree(tests / "store" / "fixtures" / "0.1.0" / "store", store)
    shutil.copy(tests / "serving" / "fixtures" / "toy-0.1.0.onnx", store / "toy" / "policy.onnx")
    pointer = json.loads((store / "toy" / "champion.json").read_text())
    pointer["files"]["onnx"] = "policy.onnx"
    pointer["checksums"]["onnx"] = checksum(store / "toy" / "policy.onnx")
    (store / "toy" / "champion.json").write_text(json.dumps(pointer))
    site.change(name="toy", store="old")
    policy = load_policy(store / "toy" / pointer["files"]["policy"])
    observation = [0.3] * policy.spaces.observation.size
    with hosted() as client:
        action = step(client, observation)["action"]
        assert list(action.values()) == pytest.approx(policy(observation), abs=1e-5)
        held = step(client, {"observation": [None] * len(observation)})
        assert (held["status"], held["action"]) == ("fallback", action)
