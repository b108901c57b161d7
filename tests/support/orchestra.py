"""Real Prefect processes for tests, and a plain client of the server's API."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import certifi
import httpx
from support.warm import stand_ins

from rlpipe.telemetry import SWITCHES

PATIENCE = 300
_IDLE_SERVICES = ("LATE_RUNS", "PAUSE_EXPIRATIONS", "FOREMAN", "CLEANUP_RECONCILER")


def prefect_command(*arguments):
    return [sys.executable, "-m", "prefect", *arguments]


def isolated(home):
    """An environment with nothing of the developer's own Prefect, and every folder in `home`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    home.mkdir(parents=True, exist_ok=True)
    # No test uses TLS, but each of Prefect's many clients would read a hundred authorities.
    first, end, _ = Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----")
    (authority := home / "authority.pem").write_text(first + end)
    return kept | {
        "PREFECT_API_SSL_CERT_FILE": str(authority),
        "SSL_CERT_FILE": str(authority),
        "HOME": str(home),
        "PYTHONPATH": str(Path(__file__).parents[1]),  # as if the toy simulator were installed
        "XDG_DATA_HOME": str(home / "data"),
        "RLPIPE_CACHE": str(home / "cache"),
        "RLPIPE_LEASE_SECONDS": "10",
        "PREFECT_HOME": str(home / "prefect"),
        **SWITCHES,
        **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE_SERVICES},
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_WORKER_QUERY_SECONDS": "1",
        "PREFECT_WORKER_PREFETCH_SECONDS": "0",
    }


def eventually(find, what):
    deadline = (asked := time.monotonic()) + PATIENCE
    while not (found := find()):
        assert asked < deadline, f"gave up waiting for {what}"
        time.sleep(min(0.3 + 3 * (time.monotonic() - asked), 5))  # A busy server is asked less.
        asked = time.monotonic()
    return found


def living():
    """Each process's parent, by its id."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = (line.split() for line in table.splitlines())
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


@dataclass
class Background:
    process: subprocess.Popen
    log: Path

    def family(self):
        parents, found = living() | stand_ins(), [self.process.pid]
        for member in found:
            found += [pid for pid, parent in parents.items() if parent == member]
        return found

    def says(self, text):
        def said():
            output = self.log.read_text()
            assert text in output or self.process.poll() is None, output
            return text in output and output

        return eventually(said, repr(text))

    def kill(self):
        """As if its machine lost power."""
        if self.process.poll() is None:
            for pid in self.family():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.wait()


@contextmanager
def background(command, environment, log, **options):
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, **options
        )
    started = Background(process, log)
    try:
        yield started
    finally:
        started.kill()


@dataclass
class Api:
    url: str
    password: str
    client: httpx.Client

    def environment(self, home):
        return isolated(home) | {
            "PREFECT_API_URL": self.url,
            "PREFECT_API_AUTH_STRING": self.password,
        }

    def call(self, method, path, body=None):
        auth = tuple(self.password.split(":"))

        def answered():
            response = self.client.request(method, self.url + path, json=body, auth=auth)
            return response.status_code != 503 and response  # as it is while SQLite is locked

        response = eventually(answered, path).raise_for_status()
        return response.json() if response.content else None

    def deployment(self, name):
        return self.call("GET", f"/deployments/name/{name}")

    def start(self, name, body):
        return self.call(
            "POST", f"/deployments/{self.deployment(name)['id']}/create_flow_run", body
        )

    def ended(self, run):
        def final():
            now = self.call("GET", f"/flow_runs/{run['id']}")
            return now["state_type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and now

        return eventually(final, f"the end of {run['name']}")

    def runs(self, name, *states):
        wanted = {"deployment_id": {"any_": [self.deployment(name)["id"]]}}
        wanted |= {"state": {"type": {"any_": states}}} if states else {}
        body = {"flow_runs": wanted, "sort": "EXPECTED_START_TIME_ASC"}
        return self.call("POST", "/flow_runs/filter", body)

    def log(self, run):
        body = {"logs": {"flow_run_id": {"any_": [run["id"]]}}}
        return "\n".join(line["message"] for line in self.call("POST", "/logs/filter", body))

    def tasks(self, run, count):
        """Each one's name and state. Their records arrive after the run's."""
        body = {"flow_runs": {"id": {"any_": [run["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}

        def ended():
            tasks = self.call("POST", "/task_runs/filter", body)
            return len(tasks) >= count and all(task["end_time"] for task in tasks) and tasks

        return [(task["name"], task["state_name"]) for task in eventually(ended, "the tasks")]

    def artifacts(self, run):
        found = self.call("POST", "/artifacts/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        return {artifact["key"]: artifact for artifact in found}

    def events(self, pipeline):
        body = {"filter": {"resource": {"id": [f"rlpipe.pipeline.{pipeline}"]}, "order": "ASC"}}
        return self.call("POST", "/events/filter", body)["events"]

    @contextmanager
    def worker(self, pool, home, **variables):
        """It takes one run at a time, and has a home and a cache of its own."""
        options = ["--pool", pool, "--type", "process", "--limit", "1", "--name", home.name]
        command = prefect_command("worker", "start", *options)
        environment = self.environment(home) | variables
        with background(command, environment, home / "worker.log", cwd=home) as worker:
            yield worker
