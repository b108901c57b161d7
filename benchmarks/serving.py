"""`rlpipe host` on one core: its speed, its swaps of the champion under load, and its memory.

    python benchmarks/serving.py [--steps 1000000]

It needs Linux and two cores, as the clients run on another. Every step is guarded and logged. The
policies have the default network and see 24 steps of the heater, and are all but untrained.
"""

import argparse
import json
import os
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import yaml

from rlpipe.store.documents import checksum
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Entry, Ledger, Version
from rlpipe.store.store import open_store

sys.path.append(str(Path(__file__).parents[1] / "datasets"))
import heater

CONNECTIONS, UNITS, SWAPS, TIMED_STEPS = 4, 1000, 100, 20_000
PIPELINE = {
    "name": "heater",
    "data": {
        "path": "heater.csv",
        "columns": {"observation": ["temp", "temp_sp", "ambient"], "action": "power"},
        "reward": "-abs(next(temp) - temp_sp)",
        "action_bounds": [0, 100],
    },
    "validation": {"holdout": 0.01},
    "simulator": None,
    "history": 24,
    "pretrain": {"algorithm": "bc", "steps": 10},
    "service": {"poll": 0.05},
}


def promote_two(file: Path) -> None:
    from rlpipe import make_trainer
    from rlpipe.policy.export import to_onnx

    registry = Registry(open_store(str(file.parent / "runs")), "heater", to_onnx)
    for number in (1, 2):
        trainer = make_trainer(file, overrides=[f"seed={number}"])
        trainer.train()
        trainer.save_policy(policy := file.parent / f"{number}.safetensors")
        (log,) = file.parent.glob("runs/_artifacts/ingest/*")
        unjudged = {"method": "fqe", "score": 0, "task": None, "holdout": 0, "origin": None}
        version = Version.model_validate(
            {"number": number, "candidate": "pretrained", "weights": checksum(policy)}
            | {"replaces": number - 1 or None, "dataset": f"ingest/{log.name}", "lineage": []}
            | unjudged
        )

        def edit(ledger: Ledger, version: Version = version) -> None:
            ledger.versions.append(version)
            ledger.history.append(Entry(event="promoted", reason="", champion=version.number))

        registry.change(edit, policy)


@contextmanager
def hosting(file: Path, core: int) -> Iterator[tuple[int, int]]:
    """The server's process id and port."""
    said = file.with_name("host.txt")
    command = ["taskset", "-c", str(core), sys.executable, "-m", "rlpipe", "host", str(file)]
    with said.open("w") as out, subprocess.Popen([*command, "--port=0"], stderr=out) as host:
        try:
            while not (found := re.search(r"http://127.0.0.1:(\d+)", said.read_text())):
                if host.poll() is not None:
                    sys.exit(said.read_text())
                time.sleep(0.1)
            yield host.pid, int(found[1])
        finally:
            host.terminate()


class Clients:
    """Each connection sends its next request as soon as it has an answer."""

    def __init__(self, port: int) -> None:
        self.sent, self.version, self.outcomes = 0, 0, Counter[str]()
        self._rows = list(heater.operate(3000))
        self._sockets = [socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTIONS)]

    def run(self, go_on: Callable[[], bool]) -> list[float]:
        """The seconds that each request took."""
        seconds = []
        with selectors.DefaultSelector() as waiting:
            for each in self._sockets:
                waiting.register(each, selectors.EVENT_READ, self._send(each))
            while waiting.get_map():
                for key, _ in waiting.select():
                    own = next(each for each in self._sockets if each is key.fileobj)
                    self._receive(own)
                    seconds.append(time.perf_counter() - key.data)
                    if go_on():
                        waiting.modify(own, selectors.EVENT_READ, self._send(own))
                    else:
                        waiting.unregister(own)
        return seconds

    def steps(self, count: int) -> list[float]:
        last = self.sent + count
        return self.run(lambda: self.sent < last)

    def _send(self, to: socket.socket) -> float:
        self.sent += 1
        minute, unit = divmod(self.sent, UNITS)
        when = f"{heater.START + minute * heater.PERIOD:%Y-%m-%dT%H:%M:%SZ}"
        readings = self._rows[minute % len(self._rows)]
        body = json.dumps({"unit": f"u{unit}", "readings": readings, "time": when})
        head = f"POST /step HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        started = time.perf_counter()
        to.sendall((head + body).encode())
        return started

    def _receive(self, own: socket.socket) -> None:
        reply = b""
        while not reply.endswith(b"}"):
            reply += own.recv(4096) or sys.exit("The server closed a connection.")
        answer = json.loads(reply.partition(b"\r\n\r\n")[2])
        self.outcomes[answer.get("status", "failed")] += 1
        self.version = answer.get("version", self.version)


def megabytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def swap_under_load(clients: Clients, registry: Registry) -> int:
    """Each swap is made once an answer has shown the one before."""
    wanted, swaps = clients.version, 0

    def go_on() -> bool:
        nonlocal wanted, swaps
        if clients.version == wanted and swaps < SWAPS:
            wanted, swaps = 3 - wanted, swaps + 1
            registry.rollback(wanted)
        return clients.version != wanted

    return len(clients.run(go_on))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the memory's course")
    steps = parser.parse_args().steps
    *_, own_core, servers_core = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pipeline.yaml")
        file.write_text(yaml.safe_dump(PIPELINE))
        heater.write_log(file.with_name("heater.csv"), 3000)
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:
            apart.submit(promote_two, file).result()
        os.sched_setaffinity(0, [own_core])
        with hosting(file, servers_core) as (pid, port):
            clients = Clients(port)
            clients.steps(2 * UNITS)
            started, spent = time.perf_counter(), cpu_seconds(pid)
            median, p99 = 1000 * np.quantile(clients.steps(TIMED_STEPS), [0.5, 0.99])
            rate = TIMED_STEPS / (time.perf_counter() - started)
            print(f"{rate:,.0f} steps a second: median {median:.1f} ms, p99 {p99:.1f} ms")
            print(f"{1000 * (cpu_seconds(pid) - spent) / TIMED_STEPS:.2f} ms of CPU for each")
            during = swap_under_load(clients, Registry(open_store(f"{folder}/runs"), "heater"))
            print(f"{SWAPS} swaps during {during:,} steps. Answers: {dict(clients.outcomes)}")
            for fifth in range(6 if steps else 0):
                clients.steps(steps // 5 if fifth else UNITS)
                memory = megabytes(pid, "VmRSS")
                print(f"after {fifth * steps // 5:>9,} more steps: {memory:.1f} MB", flush=True)
            print(f"Peak: {megabytes(pid, 'VmHWM'):.1f} MB. Answers: {dict(clients.outcomes)}")


if __name__ == "__main__":
    main()
