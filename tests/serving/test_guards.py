"""How the service protects the plant, under the settings that it ships with."""

import json
import os
import socket
import time
from datetime import UTC

import httpx
import numpy as np
import pytest
from support.cli import rlpipe
from support.service import TUNED, UNSTABLE, heater, until

from rlpipe import InputError, load_controller
from rlpipe.errors import StoreError
from rlpipe.serving.guards.oscillation import Oscillation, least_swing
from rlpipe.serving.guards.sensors import Behaviour, Sensor
from rlpipe.serving.requests import is_our_user
from rlpipe.store.objects import Objects

INFER = "/v2/models/heater/infer"


def ask(client, readings, minute=None, **more):
    if minute is not None:
        more["time"] = (heater.START + minute * heater.PERIOD).replace(tzinfo=UTC).isoformat()
    answer = client.post("/step", json={"readings": readings} | more)
    assert answer.status_code == 200, answer.text
    return answer.json()


def rows(count, gains=TUNED, seed=3):
    """The readings of a heater under a PID. A policy that moves keeps near its positions."""
    plant, pid, found = heater.Plant(seed), heater.PID(*gains), []
    for _ in range(count):
        found.append(plant.readings())
        plant.step(pid(found[-1]))
    return found


def statuses(client, readings, **more):
    return [ask(client, each, minute, **more)["status"] for minute, each in enumerate(readings)]


@pytest.mark.parametrize(
    ("wrong", "why"),
    [
        ({"temp": 32767}, "sentinel"),
        ({"ambient": -9999}, "sentinel"),
        ({"power": -9999}, "sentinel"),
        ({"temp": 55.5}, "missing_values"),
        ({"temp": "Bad"}, "missing_values"),
        ({"temp": 69}, "cannot be 69"),
        ({"ambient": 850}, "cannot be 850"),
        ({"mode": "MANUAL"}, "data.keep"),
    ],
)
def test_a_reading_that_cannot_be_believed_is_not_acted_on(site, hosted, wrong, why):
    site.change(data={"missing_values": [55.5, "Bad"], "keep": "mode == 'auto' and power > 0"})
    site.promote("plain")
    sent = [each | {"mode": "Auto"} for each in rows(5)]
    sent[3] |= wrong
    with hosted() as client:
        answers = [ask(client, each, minute) for minute, each in enumerate(sent)]
    assert [each["status"] for each in answers] == ["ok", "ok", "ok", "fallback", "ok"]
    assert why in answers[3]["reason"]
    stands = answers[2]["action"] if "power" in wrong else {"power": sent[3]["power"]}
    assert answers[3]["action"] == stands
    name = next(iter(wrong)).replace("power", "position.power")
    assert site.logged()[name].isna().tolist() == [False] * 3 + [name != "mode", False]


def test_a_frozen_reading_is_told_from_one_that_is_rightly_steady(site, hosted):
    site.promote("first")
    steady = [each | {"temp_sp": 55} for each in rows(60)]
    frozen = [*(each | {"ambient": 20.5} for each in steady[:40]), *steady[40:]]
    with hosted() as client:
        assert set(statuses(client, steady, unit="a")) == {"ok"}
        found = statuses(client, frozen, unit="b")
    assert (found[:5], found[25:40], found[40:]) == (["ok"] * 5, ["fallback"] * 15, ["ok"] * 20)
    assert "ambient is frozen at 20.5" in site.logged()["service.reason"].iloc[90]


def test_a_sensor_is_judged_by_its_own_log():
    def faults(log, values, exogenous=False):
        usual, sensor = Behaviour.of(log[:-1], log[1:], exogenous, False), Sensor()
        return [sensor.read(value, usual) is not None for value in values]

    random, clock = np.random.default_rng(0), np.arange(5000)
    level = 50 + 8 * np.sin(clock / 40) + random.normal(0, 0.05, len(clock))
    sun = np.maximum(np.sin(clock / 15), 0)
    assert not any(faults(sun, [0] * 1000)), "a long night"
    assert faults(sun, [0.5] * 20)[-1]
    assert not any(faults(level.round(), [50] * 40)), "a coarse sensor stands still for longer"
    assert not any(faults(level, 50 + 0.3 * np.arange(40) ** 2)), "a plant that runs away"
    assert not any(faults(level, [50, 75, 75.1], exogenous=True)), "a load that steps"
    assert faults(level, [50, *random.normal(0, 0.05, 500), 50.1]) == [False, *[True] * 500, False]
    glitches = np.where(clock == 900, 0, np.where((clock > 2000) & (clock < 2900), 50, level))
    assert faults(glitches, [50, 40])[-1]
    assert faults(glitches, [50] * 20)[-1]


def test_a_policy_steps_once_a_period_however_it_is_asked(site, hosted):
    site.promote("first")
    sent, noise = rows(8), {"temp": 56.0}
    with hosted() as client:
        right = [ask(client, each, minute, unit="right") for minute, each in enumerate(sent)]
        for minute, each in enumerate(sent):
            fast = [ask(client, each | noise if n else each, minute + n / 6) for n in range(6)]
            twice = [ask(client, each, minute, unit="twice") for _ in range(2)]
            jittery = ask(client, each, minute + 0.2 * (-1) ** minute * (minute > 1), unit="jit")
            assert [*fast, *twice, jittery] == [right[minute]] * 9
            assert ask(client, each, minute, unit="late") == right[minute]
            if minute in (3, 6):
                late = ask(client, each | noise, minute - 2, unit="late")
                assert (late["status"], late["action"]) == ("fallback", right[minute]["action"])
    assert site.logged().groupby("service.unit").size().tolist() == [8] * 5


def test_a_clock_that_is_set_back_or_a_caller_that_is_slow_is_noticed(site, hosted):
    site.promote("first")
    with hosted() as client:
        for minutes, expected in [
            ([100, 101, 0, 1, 2, 3], "ok ok fallback fallback ok ok"),
            ([0, 5, 10, 15, 20, 21], "ok ok ok fallback fallback ok"),
        ]:
            found = [
                ask(client, each, m, unit=expected)
                for each, m in zip(rows(6), minutes, strict=True)
            ]
            assert " ".join(each["status"] for each in found) == expected
    assert "period of 60 s" in found[3]["reason"]


def test_a_caller_that_sends_no_time_is_paced_by_the_clock(site, hosted, monkeypatch):
    site.promote("first")
    clock, passed = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock() + passed[0])
    with hosted() as client:
        for passed[0], each in zip(range(0, 600, 10), rows(60), strict=True):
            ask(client, each)
    assert len(site.logged()) == 11  # Its second request might still have been a simulation's.


def test_no_position_is_guessed(site, hosted):
    site.promote("first")
    readings = {"temp": 54, "temp_sp": 60, "ambient": 20}
    with hosted() as client:
        refusal = client.post("/step", json={"readings": readings})
        assert (refusal.status_code, "under 'power'" in refusal.json()["error"]) == (422, True)
        assert abs(ask(client, readings | {"power": 12})["action"]["power"] - 12) <= 4
        assert ask(client, readings)["status"] == "ok"
    with pytest.raises(InputError, match="where the actuator stands"):
        load_controller(site.policies["first"]).step(readings)


@pytest.mark.parametrize("policy", ["first", "plain"])
def test_the_files_limits_bind_a_champion_that_was_trained_without_them(site, hosted, policy):
    site.promote(policy)
    site.change(limits={"power": {"max": 21, "max_move": 0.01}})
    with hosted() as client:
        first, *others = rows(8)
        answers = [ask(client, first | {"power": 20.97})]
        for each in others:
            answers.append(ask(client, each | answers[-1]["action"]))
        powers = [20.97, *(each["action"]["power"] for each in answers)]
        assert max(powers) <= 21
        assert abs(np.diff(powers)).max() == pytest.approx(0.01)
        assert ask(client, first | {"power": 80}, reset=True)["action"] == {"power": 21}

        seen = {"name": "observation", "datatype": "FP32", "shape": [1, 3], "data": [50, 60, 20]}
        position = {"name": "position", "datatype": "FP32", "shape": [1, 1], "data": [10]}
        assert "inputs.position" in client.post(INFER, json={"inputs": [seen]}).json()["error"]
        if policy == "plain":
            action, _ = client.post(INFER, json={"inputs": [seen, position]}).json()["outputs"]
            assert action["data"] == [pytest.approx(10.01)]
            return
        past = position
        for expected in (0.01, 0.02):
            action, state, _ = client.post(INFER, json={"inputs": [seen, past]}).json()["outputs"]
            past = state | {"name": "state"}
            assert abs(action["data"][0] - 10) == pytest.approx(expected, abs=1e-5)
        outputs = client.post(INFER, json={"inputs": [seen | {"data": [32767, 60, 20]}, position]})
        assert [each["data"] for each in outputs.json()["outputs"][::2]] == [[10], [1]]


def test_an_oscillation_hands_its_unit_back_until_a_person_acts(site, hosted):
    site.promote("first")
    site.change(service={"guards": {"record": False}})
    calm, swinging = rows(2), rows(240, UNSTABLE)
    with hosted() as client:
        found = statuses(client, swinging)
        assert found == ["ok"] * (steps := found.index("fallback")) + ["fallback"] * (240 - steps)
        assert statuses(client, calm, unit="other") == ["ok"] * 2
        assert "rlpipe_handed_back 1.0" in client.get("/metrics").text
    until(lambda: site.store.read("heater/hand-backs.json"))
    assert set(site.logged()["service.mode"][steps:240]) == {"handed back"}
    assert "the loop oscillates" in rlpipe("review", site.file).out
    learned = rlpipe("ingest", site.file, "--json", "--set=data.path=service").json
    assert learned["transitions"] > 230
    site.promote("second")
    with hosted() as client:
        assert "the loop oscillates. power has swung" in ask(client, calm[0], 0)["reason"]
        assert "1 hand-back ended" in rlpipe("release", site.file).out
        client.follow()
        assert ask(client, calm[1], 1)["status"] == "ok"


def test_a_service_that_may_only_read_the_store_keeps_a_hand_back_too(site, monkeypatch):
    def refuse(*_):
        raise StoreError("read-only")

    site.promote("first")
    (first := site.follower()).refresh()
    with monkeypatch.context() as patch:
        patch.setattr(Objects, "update", refuse)
        first.hand_backs.add("a", "it swings.")
        until(lambda: list(site.folder.glob("service/heater/.hand-backs.json")))
    (restarted := site.follower()).refresh()
    assert restarted.hand_backs.of("a").cause == "it swings."
    rlpipe("release", site.file, "--set=service.log=elsewhere")  # As from another machine.
    for follower in (restarted, site.follower()):
        follower.refresh()
        assert follower.hand_backs.standing == []


def test_only_a_lasting_cycle_of_the_loops_own_making_is_an_oscillation():
    def alarm(action, cause=None, least=10):
        signals = np.c_[
            action, np.random.default_rng(0).normal(size=1000) if cause is None else cause
        ]
        watch = Oscillation([least], 1)
        return next((step for step, row in enumerate(signals.tolist()) if watch.add(row)), None)

    clock = np.arange(1000)
    wave = np.sin(2 * np.pi * clock / 40)
    assert alarm(50 + 20 * wave) < 6 * 40
    assert alarm(50 + 40 * wave + 6 * np.sin(clock * 1.9)) < 6 * 40, "under a ripple"
    assert alarm(50 + 20 * (-1.0) ** clock) < 15
    assert alarm(50 + 4 * wave) is None
    assert alarm(50 + 50 * wave * 0.993**clock) is None, "it dies away"
    assert alarm(50 + 20 * wave, np.roll(wave, 10) > 0) is None, "a schedule drives it"
    on_off = 100.0 * (wave > 0)
    assert alarm(on_off, least=least_swing(np.tile(on_off, 3), 100)) is None, "the log did it too"


def test_a_clearly_worse_record_hands_every_unit_back_but_one_bad_spell_does_not(site, hosted):
    site.promote("first")
    healthy = rows(330)
    spell = [
        each | {"temp_sp": each["temp_sp"] - 20 * (100 < n < 200)} for n, each in enumerate(healthy)
    ]
    with hosted() as client:
        assert set(statuses(client, spell)) == {"ok"}
    with hosted() as client:
        off = [each | {"temp_sp": each["temp"] // 1 - 20} for each in healthy[:225]]
        reasons = [ask(client, each, minute)["reason"] or "" for minute, each in enumerate(off)]
        assert [each.startswith("Handed back") for each in reasons] == [False] * 220 + [True] * 5
        assert "clearly worse than the baseline" in ask(client, healthy[0], unit="other")["reason"]
        assert client.post(INFER, content=json.dumps({})).status_code == 503


def test_the_owner_of_a_connection_is_known(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        ends = client.getsockname(), server.getsockname()
        assert is_our_user(*ends)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda own=os.geteuid(): own + 1)  # noqa: B008
            assert not is_our_user(*ends)
    assert not is_our_user(*ends)


def test_another_user_of_the_machine_cannot_command_the_service(site, served_here, monkeypatch):
    site.promote("first")
    with served_here() as url, httpx.Client(base_url=url, trust_env=False) as own:
        assert ask(own, rows(1)[0])["status"] == "ok"
        monkeypatch.setattr(os, "geteuid", lambda own=os.geteuid(): own + 1)  # noqa: B008
        with httpx.Client(base_url=url, trust_env=False) as other:
            for route in ("/step", INFER):
                refusal = other.post(route, json={"readings": rows(1)[0], "reset": True})
                assert (refusal.status_code, "RLPIPE_TOKEN" in refusal.text) == (403, True)
            assert other.get("/health").status_code == other.get("/metrics").status_code == 200
    assert len(site.logged()) == 1
