"""`rlpipe connect` against asyncua's server."""

import asyncio
from ast import literal_eval
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from asyncua import ua
from asyncua.client.ua_session import UaSession
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.ua.ua_binary import struct_to_binary
from support.cli import rlpipe
from support.connector import certificate, connecting, refusal
from support.service import MAX_MOVE, heater, heater_plc, until

from rlpipe import load_controller
from rlpipe.serving.opcua import connector


@pytest.fixture(scope="module")
def running_plc():
    with heater_plc.Plc(seed=1, start=heater.START.replace(year=2026)) as plc:
        yield plc


@pytest.fixture
def plc(running_plc, site, monkeypatch):
    monkeypatch.setattr(connector, "_RECONNECT_SECONDS", 0.05)
    running_plc.plant, running_plc.spoilt = heater.Plant(1), {}
    running_plc.obeys = True
    running_plc.set("enable", False)
    with monkeypatch.context() as patch:  # The last test's connector is gone.
        patch.setattr(heater_plc, "WATCHDOG_SECONDS", 0)
        running_plc.run(1)
    site.change(service={"opcua": running_plc.settings})
    site.promote("first")
    return running_plc


@contextmanager
def connected(site, plc, write):
    """One that may write first watches the heartbeat for two steps, which are over by then."""
    with connecting(site, write) as follower:
        plc.wait_for_client()
        assert remote(plc.run(write)) == [False] * write
        yield follower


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
    rows = site.logged()[2:]
    assert list(rows["power"][:11]) == [step.power for step in steps[:11]]
    assert list(rows["service.version"].fillna(0)) == [1] * 7 + [2] * 4 + [0] * 3
    assert (rows["power"] - rows["position.power"]).abs().max() <= MAX_MOVE


def test_the_files_limits_and_the_guards_hold_here_too(site, plc):
    site.change(limits={"power": {"step": 0.0625, "max_move": 0.0625, "min_hold": 2}})
    plc.set("enable", True)
    with connected(site, plc, write=True) as follower:
        steps = plc.run(8)
        plc.spoilt["temp"] = ua.DataValue(32767.0)
        steps += plc.run(1)
        plc.spoilt.clear()
        steps += plc.run(1)
        follower.hand_backs.add(None, "it swings.")
        steps += plc.run(2)
    assert remote(steps) == [True] * 8 + [False, True, False, False]
    powers = np.array([step.power for step in steps[:8]])
    moved = np.diff(powers) != 0
    assert (powers % 0.0625 == 0).all()
    assert abs(np.diff(powers)).max() == 0.0625
    assert not (moved[1:] & moved[:-1]).any()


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
        assert remote(plc.run(9)) == [True] * 7 + [False] * 2  # In the log, it stands for one.
    faulty = site.logged().query("`service.mode` == 'handed back'")
    assert faulty["temp"].isna().all()
    assert all(any(fault in reason for reason in faulty["service.reason"]) for fault in FAULTS)


def test_a_refused_write_stops_the_heartbeat(site, plc, caplog):
    site.change(service={"opcua": plc.settings | {"write": {}}})  # `power` is read-only.
    plc.set("enable", True)
    with connected(site, plc, write=True):
        assert remote(plc.run(3)) == [False] * 3
    assert "refuses to write service.opcua.nodes.power" in caplog.text
    assert site.logged()["power"][2:].isna().all()


def test_in_real_time_the_heartbeat_stops_when_the_readings_do(site, plc, caplog, monkeypatch):
    monkeypatch.setattr(connector, "SCAN_SECONDS", 0.05)
    opcua = plc.settings | {"clock": None, "stale_after": 0.5, "steady": ["ambient"]}
    site.change(service={"opcua": opcua, "period": "50ms"})
    plc.set("enable", True)
    beats, temps = set(), iter(np.arange(50, 60, 1e-3).tolist())
    node = plc.server.get_node(ua.NodeId("temp", 2))

    def beating():
        plc.loop.post(node.write_value(next(temps)))
        beats.add(plc.get("heartbeat"))
        return len(beats) > 5

    with connecting(site, write=True):
        until(beating)
        caplog.clear()
        until(lambda: "temp is stale" in caplog.text)
        last = plc.get("heartbeat")
        for _ in range(3):
            plc.wait_for_client()
        assert plc.get("heartbeat") == last


def test_wrong_settings_are_named(site, plc):
    def cause(*options, **opcua):
        site.change(service={"opcua": plc.settings | opcua})
        outcome = rlpipe("connect", site.file, *options)
        assert outcome.status == 2, outcome.err
        return outcome.err

    nodes = plc.settings["nodes"]
    assert "service.opcua.enable" in cause("--write", enable=None)
    assert "nodes.temp: the server has no variable" in cause(nodes=nodes | {"temp": "ns=2;s=T"})
    assert "nodes.temp: 'TT101' is no node" in cause(nodes=nodes | {"temp": "TT101"})
    assert "no node for ['temp_sp', 'ambient', 'power']" in cause(nodes={"temp": nodes["temp"]})
    assert "secret" not in cause(url=plc.url.replace("//", "//user:secret@"))


def test_a_reconnection_takes_no_extra_step(site, plc):
    plc.set("enable", True)
    with connected(site, plc, write=True):
        steps = plc.run(2)
        written = plc.get("remote_power"), plc.get("heartbeat")
        for _ in range(3):
            plc.stop()
            plc.start()
            plc.wait_for_client()
        assert (plc.get("remote_power"), plc.get("heartbeat")) == written
        steps += plc.run(2)
    assert remote(steps) == [True] * 4
    assert site.logged()["service.time"].is_unique


def test_nor_does_a_restart_of_the_connector(site, plc):
    plc.set("enable", True)
    with connected(site, plc, write=True):
        assert remote(plc.run(1)) == [True]
    written = plc.get("remote_power"), plc.get("heartbeat")
    with connecting(site, write=True):
        plc.wait_for_client()
        assert (plc.get("remote_power"), plc.get("heartbeat")) == written


def test_steps_that_the_plc_ignored_are_not_logged_as_control(site, plc, caplog):
    plc.set("enable", True)
    with connected(site, plc, write=True):
        steps = plc.run(5)
        plc.obeys = False
        steps += plc.run(20)
        plc.obeys = True
        steps += plc.run(6)
    rows = site.logged()[2:-1]
    control = (rows["service.mode"] == "control").to_numpy()
    assert control[:5].all()
    assert control[-5:].all()
    assert not control[7:25].any()  # At first, the PID's moves may pass for a limit on the rate.
    assert rows["power"][~control].isna().all()
    assert "The actuator does not go where version 1 sends it" in caplog.text


def test_a_plc_that_limits_the_rate_is_still_under_control(site, plc, monkeypatch):
    plc.set("enable", True)
    with connected(site, plc, write=True):
        plc.run(2)
        get = plc.get
        halved = {"remote_power": lambda: (get("remote_power") + get("power")) / 2}
        monkeypatch.setattr(plc, "get", lambda name: halved.get(name, lambda: get(name))())
        plc.run(6)
    assert set(site.logged()["service.mode"][2:-1]) == {"control"}


def test_of_two_writers_one_ends_however_it_spells_the_heartbeat(site, plc, tmp_path):
    plc.set("enable", True)
    other = site.copy(tmp_path / "other")
    other.change(service={"opcua": plc.settings | {"heartbeat": "ns=2;s=heartbeat"}})
    with connected(site, plc, write=True) as first, connecting(other, write=True) as second:
        until(lambda: plc.run(1) and second.task.done(), seconds=30)
        assert "Another `rlpipe connect --write`" in str(second.task.exception())
        assert not first.task.done()
    assert set(other.logged()["service.mode"]) == {"shadow"}


def test_a_plc_may_clear_each_beat(site, plc):
    plc.set("enable", True)
    with connected(site, plc, write=True):
        for _ in range(3):
            assert remote(plc.run(1)) == [True]
            plc.set("heartbeat", 0)


def test_a_write_has_no_status_or_timestamp(site, plc, monkeypatch):
    fields, write = set(), UaSession.write_attributes

    def watched(self, nodes, values, *rest):
        fields.update(struct_to_binary(value)[0] for value in values)  # A bit for each that it has.
        return write(self, nodes, values, *rest)

    monkeypatch.setattr(UaSession, "write_attributes", watched)
    plc.set("enable", True)
    with connected(site, plc, write=True):
        plc.run(1)
    assert fields == {1}


class Renumbered(heater_plc.Plc):
    """Another loop with the same tags has taken the heater's index."""

    async def _build(self):
        index = await self.server.register_namespace("urn:another:loop")
        for name, kind in heater_plc.TYPES.items():
            value = ua.Variant({"clock": self.time, "enable": True}.get(name, 50), kind)
            node = await self.server.nodes.objects.add_variable(ua.NodeId(name, index), name, value)
            await node.set_writable()
        await super()._build()


def test_nodes_keep_their_namespace_when_the_server_renumbers_them(site, monkeypatch):
    monkeypatch.setattr(connector, "_RECONNECT_SECONDS", 0.05)
    before, after = heater_plc.Plc(1, heater.START), Renumbered(1, heater.START + 9 * heater.PERIOD)
    after.server.set_endpoint(before.url)
    by_index = str(before.settings).replace(f"nsu={heater_plc.NAMESPACE}", "ns=2")
    site.change(service={"opcua": literal_eval(by_index)})
    site.promote("first")
    with ExitStack() as servers:
        with connecting(site, write=True):
            with before:
                before.wait_for_client()
            servers.enter_context(after).set("enable", True)
            after.wait_for_client(30)
            assert remote(after.run(2)) == [True] * 2
        with connected(site, after, write=True):  # As after a power cut.
            assert remote(after.run(2)) == [True] * 2
        assert after.server.read_attribute_value(ua.NodeId("heartbeat", 2)).Value.Value == 50


class Operator:
    def __init__(self):
        self.passwords = []

    def get_user(self, iserver, username=None, password=None, certificate=None):
        self.passwords += [password] * bool(password)
        return User(UserRole.User) if (username, password) == ("operator", "secret") else None


def test_a_password_goes_only_to_a_known_server_and_never_in_clear_text(site, monkeypatch):
    plc, operator = heater_plc.Plc(seed=1, start=heater.START), Operator()
    server, security = (certificate(site.folder, name) for name in ("server", "client"))
    security["server_certificate"] = server["certificate"]
    site.promote("first")
    asyncio.run(plc.server.load_certificate(server["certificate"]))
    asyncio.run(plc.server.load_private_key(server["private_key"]))
    kinds = ("NoSecurity", "Basic256Sha256_Sign", "Basic256Sha256_SignAndEncrypt")
    plc.server.set_security_policy([ua.SecurityPolicyType[kind] for kind in kinds])
    plc.server.iserver.set_user_manager(operator)
    monkeypatch.setenv("RLPIPE_OPCUA_USER", "operator")
    monkeypatch.setenv("RLPIPE_OPCUA_PASSWORD", "guess")

    def cause(**changes):
        return refusal(site, plc.settings | {"security": security | changes})

    with plc:
        for endpoint in plc.server.iserver.endpoints:
            for token in endpoint.UserIdentityTokens:
                token.SecurityPolicyUri = "http://opcfoundation.org/UA/SecurityPolicy#None"
        assert "RLPIPE_OPCUA_USER needs service.opcua.security" in refusal(site, plc.settings)
        assert "in clear text" in cause(mode="Sign")
        assert "not the one in" in cause(server_certificate=security["certificate"])
        assert "cannot read" in cause(server_certificate="absent.der")
        assert operator.passwords == []
        assert "does not accept the login" in cause()
        monkeypatch.setenv("RLPIPE_OPCUA_PASSWORD", "secret")
        plc.set("enable", True)
        with connected(site, plc, write=True):
            assert remote(plc.run(3)) == [True] * 3
