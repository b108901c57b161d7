"""From a quiet log through a probe and a trial to a champion: python datasets/closed_loop.py

The heater runs behind an OPC UA server on loopback, and all else is done by rlpipe's commands.
It needs the `opcua` extra. The files stay in the folder that it names.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import heater
import yaml
from heater_plc import Plc, Step

LOG_SEED, PLANT_SEED = 0, 1
DAY = 1440


class Loop:
    def __init__(
        self, folder: Path, plc: Plc, rows: int, overrides: Sequence[str] = (), quiet: bool = False
    ) -> None:
        self.plc, self.file = plc, folder / "pipeline.yaml"
        self._overrides = [f"--set={override}" for override in overrides]
        self._twin, self._twins_pid = heater.Plant(PLANT_SEED, quiet), heater.PID()
        heater.write_log(folder / "heater.csv", rows, LOG_SEED, quiet)
        settings = yaml.safe_load(Path(__file__).with_name("heater.yaml").read_text())
        settings["store"] = "runs"
        settings["data"]["path"] = ["heater.csv", "service/*"]
        settings["export"] = {"onnx": True}
        settings["service"] = {"opcua": plc.settings}
        self.file.write_text(yaml.safe_dump(settings, sort_keys=False))

    def command(self, name: str, *options: str) -> list[str]:
        print(f"\n$ rlpipe {' '.join([name, self.file.name, *options])}", flush=True)
        return [sys.executable, "-m", "rlpipe", name, str(self.file), *options, *self._overrides]

    def rlpipe(self, name: str, *options: str) -> Any:
        done = subprocess.run([*self.command(name, *options), "--json"], stdout=subprocess.PIPE)
        if done.returncode:
            sys.exit(f"`rlpipe {name}` failed.")
        return json.loads(done.stdout)

    @contextmanager
    def connected(self, *options: str) -> Iterator["subprocess.Popen[bytes]"]:
        with subprocess.Popen(self.command("connect", *options)) as connector:
            try:
                self.plc.wait_for_client()
                yield connector
            finally:
                connector.terminate()

    def operate(self, minutes: int) -> tuple[list[Step], float]:
        """The plant's steps, and what its PID would have cost with the same loads and noise."""
        costs = []
        for _ in range(minutes):
            before = self._twin.readings()
            self._twin.step(self._twins_pid(before))
            costs.append(heater.cost(before, self._twin.readings()))
        return self.plc.run(minutes), fmean(costs)


def demonstrate(loop: Loop) -> None:
    def said(name: str, *options: str) -> Any:
        print((answer := loop.rlpipe(name, *options))["reason"])
        return answer

    def operate(minutes: int) -> str:
        steps, pids_cost = loop.operate(minutes)
        cost = fmean(step.cost for step in steps)
        return (
            f"a minute truly cost {cost:.2f}, where the PID alone would have cost {pids_cost:.2f}"
        )

    print("Its log has one setpoint and no moves by hand, so it cannot say what the power does.")
    subprocess.run(loop.command("probe"), check=True)
    minutes = said("probe", "--start")["steps"]
    loop.plc.set("enable", True)
    with loop.connected("--write"):
        # It first watches the heartbeat for another writer.
        print(f"During the probe {operate(minutes + 5)}.")

    verdict = loop.rlpipe("run")["promote"]
    print(verdict["reason"])
    if verdict["outcome"] != "awaiting_approval":
        sys.exit("There is no candidate to try.")

    said("trial", "--start")
    with loop.connected("--write"):
        while (review := said("review"))["trial"]["verdict"] == "running":
            loop.operate(DAY)
        if not said("promote")["promoted"]:
            sys.exit("The trial gave no champion.")
        loop.operate(DAY // 4)  # The connector follows the champion within a second.
        print(f"\nIn a day under the champion {operate(DAY)}.\nReport: {review['report']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="empty or new; default: a new one")
    parser.add_argument("--rows", type=int, default=30_000, help="minutes in the PID's log")
    args = parser.parse_args()
    folder = args.folder or Path(tempfile.mkdtemp(prefix="closed-loop-"))
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        sys.exit(f"{folder} is not empty.")
    with Plc(PLANT_SEED, heater.START + args.rows * heater.PERIOD, quiet=True) as plc:
        print(f"The heater is at {plc.url}, and its files are in {folder}.")
        demonstrate(Loop(folder, plc, args.rows, quiet=True))


if __name__ == "__main__":
    main()
