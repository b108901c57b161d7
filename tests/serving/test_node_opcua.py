"""`rlpipe connect` against node-opcua's server, which shares no code with its client."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from support.connector import certificate, connecting, refusal
from support.service import MAX_MOVE, heater, heater_plc, until

TOOLS = Path(__file__).parents[2] / ".tools"
MODULES = TOOLS / "node-opcua" / "node_modules"
NODE = shutil.which("node", path=f"{TOOLS / 'node' / 'bin'}{os.pathsep}{os.environ['PATH']}")

pytestmark = pytest.mark.skipif(
    not (NODE and MODULES.is_dir()), reason="scripts/install-test-tools.sh installs node-opcua"
)


def node(name):
    return f"nsu={heater_plc.NAMESPACE};s={name}"


class Server:
    def __init__(self, folder, port):
        self.folder, self.output = folder, folder / "output.txt"
        self.settings = {
            "url": f"opc.tcp://127.0.0.1:{port}",
            "nodes": {name: node(name) for name in heater_plc.READ},
            "write": {"power": node("remote_power")},
            **{name: node(name) for name in ("enable", "heartbeat", "clock")},
        }

    def said(self):
        lines = self.output.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith('{"')]

    def security(self, client="trusted", **changes):
        files = certificate(self.folder, client)
        return files | {"server_certificate": self.said()[0]["certificate"]} | changes


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, plant, pid, rows = tmp_path_factory.mktemp("node"), heater.Plant(1), heater.PID(), []
    for _ in range(1000):
        rows.append(plant.readings())
        plant.step(pid(rows[-1]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    trusted = certificate(folder, "trusted")["certificate"]
    settings = {"folder": str(folder), "port": port, "rows": rows, "trusted": trusted}
    (folder / "settings.json").write_text(json.dumps(settings))
    command = [NODE, Path(__file__).with_name("node_opcua_server.js"), folder / "settings.json"]
    environment = os.environ | {"NODE_PATH": str(MODULES), "XDG_CONFIG_HOME": str(folder)}
    server = Server(folder, port)
    with (
        server.output.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output) as process,
    ):
        try:
            until(lambda: server.said() or process.poll() is not None)
            assert process.poll() is None
            yield server
        finally:
            process.kill()


def served(site, server, writes, **changes):
    """The first rows of the log, and the actions that the server was sent meanwhile."""
    site.change(service={"opcua": server.settings | changes})
    site.promote("first")
    earlier = len(server.said())

    def logged():
        with suppress(ValueError):  # The file may end within a row.
            return len(site.logged())
        return 0

    with connecting(site, writes):
        until(lambda: logged() >= 8)
    sent = [each for each in server.said()[earlier:] if each["node"] != "heartbeat"]
    return site.logged()[:8], sent


def test_a_shadow_logs_and_writes_nothing(site, server):
    rows, sent = served(site, server, False)
    assert (set(rows["service.mode"]), set(rows["service.status"]), sent) == (
        {"shadow"},
        {"ok"},
        [],
    )


@pytest.mark.parametrize("mode", [None, "Sign", "SignAndEncrypt"])
def test_control_takes_one_step_a_period(site, server, monkeypatch, mode):
    if mode:
        monkeypatch.setenv("RLPIPE_OPCUA_USER", "operator")
        monkeypatch.setenv("RLPIPE_OPCUA_PASSWORD", "secret")
    rows, sent = served(site, server, True, security=mode and server.security(mode=mode))
    assert list(rows["service.mode"]) == ["shadow"] * 2 + ["control"] * 6
    assert list(rows["power"][2:]) == pytest.approx([each["value"] for each in sent[:6]])
    assert len({each["step"] for each in sent}) == len(sent)
    assert (rows["power"] - rows["position.power"]).abs().max() <= MAX_MOVE


def test_a_node_of_an_abstract_type_is_written_as_what_it_holds(site, server):
    rows, sent = served(site, server, True, write={"power": node("remote_integer")})
    assert [each["value"] for each in sent[:6]] == list(rows["proposed.power"][2:].round())


def test_a_node_that_holds_no_number_is_named(site, server):
    rows, sent = served(site, server, True, write={"power": node("remote_text")})
    assert sent == []
    assert "write.power is a String" in rows["service.reason"][2]


def test_each_refusal_names_its_cause(site, server, monkeypatch):
    site.promote("first")

    def cause(**security):
        return refusal(site, server.settings | {"security": server.security(**security)})

    other = certificate(server.folder, "stranger")
    assert "does not trust service.opcua.security.certificate" in cause(client="stranger")
    assert "not the one in service.opcua.security.server_certificate" in cause(
        server_certificate=other["certificate"]
    )
    assert "is not the key of" in cause(private_key=other["private_key"])
    assert "valid only from 2020-01-01 to 2020-01-02" in cause(client="expired")
    offers = "it offers no security, Basic256Sha256 with Sign, Basic256Sha256 with SignAndEncrypt"
    assert offers in cause(policy="Aes256Sha256RsaPss")
    monkeypatch.setenv("RLPIPE_OPCUA_USER", "operator")
    monkeypatch.setenv("RLPIPE_OPCUA_PASSWORD", "guess")
    assert "does not accept the login" in cause()
