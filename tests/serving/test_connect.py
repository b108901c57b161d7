"""`rlpipe connect` against a real OPC UA server."""

import asyncio
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from asyncua import ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.crypto.permission_rules import User, UserRole
from cryptography.x509.oid import ExtendedKeyUsageOID
from support.cli import rlpipe
from support.service import MAX_MOVE, heater, heater_plc, until

from rlpipe import InputError, load_controller
from rlpipe.serving import connector
from rlpipe.serving.connector import Connector
from rlpipe.serving.step_log import StepLog


@pytest.fixture(scope="module")
def running_plc():
    with heater_plc.Plc(seed=1, start=heater.START.replace(year=2026)) as plc:
        yield plc


@pytest.fixture
def plc(running_plc, site, monkeypatch):
    monkeypatch.setattr(connector, "_RECONNECT_SECONDS", 0.05)
    running_plc.plant, running_plc.spoilt = heater.Plant(1), {}
    running_plc.set("enable", False)
    with monkeypatch.context() as patch:  # The last test's connector is gone.
        patch.setattr(heater_plc, "WATCHDOG_SECONDS", 0)
        running_plc.run(1)
    site.change(service={"opcua": running_plc.settings})
    site.promote("first")
    return running_plc


@contextmanager
def connected(site, plc, write):
    """A connector in a thread. It yields its follower, whose `refresh` stands for a poll."""
    follower, loop = site.follower(), asyncio.new_event_loop()
    follower.refresh()

    def run():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    with StepLog(site.settings) as log:
        task = loop.create_task(Connector(site.settings, follower, log, write).run())
        (thread := threading.Thread(target=run)).start()
        try:
            plc.wait_for_client()
            yield follower
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
            loop.close()


def remote(steps):
    return [step.remote for step in steps]


def test_a_shadow_writes_nothing_and_logs_both_actions(site, plc):
    plc.set("enable", True)
    written = plc.get("remote_power"), plc.get("heartbeat")
    with connected(site, plc, write=False):
        steps = plc.run(20)
    assert (plc.get("remote_power"), plc.get("heartbeat")) == written
    rows = site.logged()
    assert set(rows["service.mode"]) == {"shadow"}
    assert list(rows["power"][1:]) == [step.power for step in steps]
    controller, stood = load_controller(site.policies["first"]), rows["power"][0]
    for row in rows.to_dict("records"):
        expected = controller.step(row | {"power": stood}).action["power"]
        assert row["proposed.power"] == pytest.approx(expected, abs=1e-4)
        stood = row["power"]


def test_control_follows_the_enable_tag_and_the_champion(site, plc):
    with connected(site, plc, write=True) as follower:
        written = plc.get("remote_power"), plc.get("heartbeat")
        steps = plc.run(3)
        assert (plc.get("remote_power"), plc.get("heartbeat")) == written
        plc.set("enable", True)
        steps += plc.run(4)
        site.promote("second")
        follower.refresh()
        steps += plc.run(4)
        site.registry.rollback("baseline")
        follower.refresh()
        written = plc.get("heartbeat")
        steps += plc.run(3)
        assert plc.get("heartbeat") == written
    assert remote(steps) == [False] * 3 + [True] * 8 + [False] * 3
    rows = site.logged()[1:]
    assert list(rows["power"][:11]) == [step.power for step in steps[:11]]
    assert list(rows["service.version"].fillna(0)) == [1] * 7 + [2] * 4 + [0] * 3
    assert (rows["power"] - rows["position.power"]).abs().max() <= MAX_MOVE


FAULTS = {
    "BadSensorFailure": ua.DataValue(55.0, ua.StatusCode(ua.StatusCodes.BadSensorFailure)),
    "UncertainLastUsableValue": ua.DataValue(
        55.0, ua.StatusCode(ua.StatusCodes.UncertainLastUsableValue)
    ),
    "not a finite number": ua.DataValue(np.nan),
    "stale": ua.DataValue(55.0, SourceTimestamp=heater.START),
}


def test_an_unfit_reading_stops_the_heartbeat_until_it_is_well(site, plc):
    plc.set("enable", True)
    plc.spoilt = {"temp_sp": FAULTS["stale"]}  # A setpoint may stand for ever.
    with connected(site, plc, write=True):
        for shown in FAULTS.values():
            plc.spoilt["temp"] = shown
            assert remote(plc.run(2)) == [False, False]
            del plc.spoilt["temp"]
            assert remote(plc.run(2)) == [True, True]
        plc.spoilt["temp"] = ua.DataValue(55.0)  # With no timestamp, only its standing still shows.
        assert remote(plc.run(8)) == [True] * 6 + [False] * 2
    faulty = site.logged().query("`service.mode` == 'handed back'")
    assert faulty["temp"].isna().all()
    assert all(any(fault in reason for reason in faulty["service.reason"]) for fault in FAULTS)


def test_a_refused_write_stops_the_heartbeat(site, plc, caplog):
    site.change(service={"opcua": plc.settings | {"write": {}}})  # `power` is read-only.
    plc.set("enable", True)
    with connected(site, plc, write=True):
        assert remote(plc.run(3)) == [False] * 3
    assert "refuses to write service.opcua.nodes.power" in caplog.text
    assert site.logged()["power"].isna().all()


def test_in_real_time_the_heartbeat_stops_when_the_readings_do(site, plc, caplog):
    opcua = plc.settings | {"clock": None, "stale_after": 0.5}
    site.change(service={"opcua": opcua, "period": "50ms"})
    plc.set("enable", True)
    first, temps = plc.get("heartbeat"), iter(np.arange(50, 60, 1e-3).tolist())
    node = plc.server.get_node(ua.NodeId("temp", 2))
    with connected(site, plc, write=True):
        until(
            lambda: plc.loop.post(node.write_value(next(temps))) or plc.get("heartbeat") > first + 9
        )
        caplog.clear()
        until(lambda: "temp is stale" in caplog.text)
        last = plc.get("heartbeat")
        for _ in range(3):
            plc.wait_for_client()
        assert plc.get("heartbeat") == last


def test_wrong_settings_are_named(site, plc):
    def refusal(*options, **opcua):
        site.change(service={"opcua": plc.settings | opcua})
        outcome = rlpipe("connect", site.file, *options)
        assert outcome.status == 2, outcome.err
        return outcome.err

    nodes = plc.settings["nodes"]
    assert "service.opcua.enable" in refusal("--write", enable=None)
    assert "nodes.temp: the server has no variable" in refusal(nodes=nodes | {"temp": "ns=2;s=T"})
    assert "nodes.temp: 'TT101' is no node" in refusal(nodes=nodes | {"temp": "TT101"})
    assert "no node for ['temp_sp', 'ambient', 'power']" in refusal(nodes={"temp": nodes["temp"]})
    assert "secret" not in refusal(url=plc.url.replace("//", "//user:secret@"))


def test_a_second_connector_may_not_write(site, plc):
    with site.process("connect", "--write") as first:
        until(lambda: "Connected" in first.said())
        second = rlpipe("connect", site.file, "--write")
        assert (second.status, "Another `rlpipe connect --write`" in second.err) == (2, True)
    with site.process("connect", "--write") as after_a_kill:
        until(lambda: "Connected" in after_a_kill.said())


class Operator:
    def get_user(self, iserver, username=None, password=None, certificate=None):
        return User(UserRole.User) if (username, password) == ("operator", "secret") else None


def test_a_server_that_signs_and_encrypts_and_wants_a_password(site, monkeypatch):
    plc = heater_plc.Plc(seed=1, start=heater.START)
    uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
    for name in ("server", "client"):
        files = site.folder / f"{name}.pem", site.folder / f"{name}.der"
        asyncio.run(setup_self_signed_certificate(*files, f"urn:{name}", "localhost", uses, {}))
    security = {"certificate": "client.der", "private_key": "client.pem"}
    site.promote("first")

    def refusal(**opcua):
        site.change(service={"opcua": plc.settings | opcua})
        follower, log = site.follower(), StepLog(site.settings)
        with pytest.raises(InputError) as caught:
            asyncio.run(asyncio.wait_for(Connector(site.settings, follower, log, False).run(), 30))
        return str(caught.value)

    asyncio.run(plc.server.load_certificate(site.folder / "server.der"))
    asyncio.run(plc.server.load_private_key(site.folder / "server.pem"))
    plc.server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
    plc.server.iserver.set_user_manager(Operator())
    with plc:
        monkeypatch.setenv("RLPIPE_OPCUA_USER", "operator")
        monkeypatch.setenv("RLPIPE_OPCUA_PASSWORD", "guess")
        assert "refuses this client" in refusal()
        assert "cannot read" in refusal(security=security | {"server_certificate": "absent.der"})
        assert "PASSWORD" in refusal(security=security | {"server_certificate": "server.der"})
        monkeypatch.setenv("RLPIPE_OPCUA_PASSWORD", "secret")
        plc.set("enable", True)
        with connected(site, plc, write=True):
            assert remote(plc.run(3)) == [True] * 3
