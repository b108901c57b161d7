"""A heater's pipeline with barely trained policies, which a test promotes without any gate."""

import functools
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, timedelta
from pathlib import Path

import pandas as pd
import yaml
from support.cli import rlpipe
from support.warm import PYTHON

from rlpipe.config.load import load_pipeline
from rlpipe.data.service_log import CONTROL, Tags
from rlpipe.policy.export import to_onnx
from rlpipe.serving.follower import Follower
from rlpipe.serving.step_log import StepLog
from rlpipe.serving.unit import Step, Unit
from rlpipe.store.documents import checksum
from rlpipe.store.registry import Registry
from rlpipe.store.registry_records import Entry, Version
from rlpipe.store.store import open_store

DATASETS = Path(__file__).resolve().parents[2] / "datasets"
sys.path.append(str(DATASETS))

import closed_loop  # noqa: E402, F401
import heater  # noqa: E402
import heater_plc  # noqa: E402, F401

ROWS = 3000
MAX_MOVE = 4
PIPELINE = {
    "name": "heater",
    "data": {
        "path": ["heater.csv", "service/*"],
        "columns": {
            "observation": ["temp", "temp_sp", "ambient"],
            "action": ["power"],
            "exogenous": ["temp_sp", "ambient"],
        },
        "reward": "-abs(next(temp) - temp_sp) - 0.1 * abs(power - prev(power))",
        "action_bounds": [0, 100],
        "settle_seconds": 0,
    },
    "validation": {"holdout": 0.01},
    "simulator": None,
    "history": 3,
    "limits": {"power": {"max_move": MAX_MOVE}},
    "network": {"hidden": [16]},
    "pretrain": {"algorithm": "bc", "steps": 20},
    "service": {"poll": 0.02},
}
POLICIES = {
    "first": [],
    "second": ["seed=1", "history=5"],
    "plain": ["seed=2", "history=1", "limits={}"],
}
TAGS = Tags(("temp", "temp_sp", "ambient"), ("power",))
LOGGED, TUNED, UNSTABLE = (0.8, 0.03), (2.2, 0.08), (12, 1.5)


class Site:
    def __init__(self, folder, policies, dataset):
        self.folder, self.policies, self.dataset = folder, policies, dataset
        self.file = folder / "pipeline.yaml"

    @classmethod
    def train(cls, folder, policies=POLICIES, **sections):
        if not (folder / "heater.csv").exists():
            heater.write_log(folder / "heater.csv", ROWS)
        (site := cls(folder, {}, None)).file.write_text(yaml.safe_dump(PIPELINE))
        site.change(**sections)
        site.dataset = f"ingest/{Path(rlpipe('ingest', site.file, '--json').json['path']).name}"
        for name, overrides in policies.items():
            trained = rlpipe("pretrain", site.file, "--json", *_flags(overrides))
            site.policies[name] = Path(trained.json["policy"])
        return site

    def copy(self, folder):
        shutil.copytree(self.folder, folder)
        return Site(folder, self.policies, self.dataset)

    def change(self, **sections):
        """Lay these over the file's sections."""
        document = yaml.safe_load(self.file.read_text())
        for name, section in sections.items():
            known = isinstance(section, dict) and name in document
            document[name] = document[name] | section if known else section
        self.file.write_text(yaml.safe_dump(document))

    @property
    def settings(self):
        return _loaded(self.file, self.file.read_text())

    @property
    def store(self):
        return open_store(self.settings.resolve(self.settings.store))

    @property
    def registry(self):
        return Registry(self.store, "heater", exported)

    def promote(self, name, *, onnx=True, improvement=None):
        policy = self.policies[name]

        def edit(ledger):
            number = len(ledger.versions) + 1
            version = Version(
                number=number,
                candidate="pretrained",
                weights=checksum(policy),
                replaces=ledger.champion,
                method="fqe",
                score=0,
                improvement=improvement,
                task=None,
                holdout=0.1,
                origin=None,
                dataset=self.dataset,
                lineage=[self.dataset],
            )
            ledger.versions.append(version)
            ledger.history.append(Entry(event="promoted", reason="By a test.", champion=number))

        return Registry(self.store, "heater", exported if onnx else None).change(edit, policy)

    def follower(self, candidates="never"):
        return Follower(self.settings, self.store, lambda file, _: exported(file), candidates)

    def logged(self):
        files = sorted(self.folder.glob("service/heater/*.csv"))
        return pd.concat(map(pd.read_csv, files), ignore_index=True) if files else pd.DataFrame()

    @contextmanager
    def process(self, *arguments, python=(), **options):
        """A command in the background. `.said()` gives its messages so far."""
        said = self.folder / f"{arguments[0]}.txt"
        command = [
            PYTHON if python else sys.executable,
            *python,
            "-m",
            "rlpipe",
            *arguments,
            self.file,
            "--json",
        ]
        with (
            said.open("w") as errors,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, **options) as process,
        ):
            process.said = said.read_text
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def host(self, **options):
        with self.process("host", "--port=0", **options) as process:
            found = until(lambda: re.search(r"http://(\S+)", process.said()) or process.poll())
            assert isinstance(found, re.Match), process.said()
            process.address = found[1]
            yield process


def serve(site, gains, steps=1500, mode=CONTROL, propose=None, day=5):
    """Log the champion as if it acted as a PID with these gains does."""
    (follower := site.follower()).refresh()
    plant, pid = heater.Plant(day), heater.PID(*gains)
    start = (heater.START + timedelta(day)).replace(tzinfo=UTC).timestamp()
    with StepLog(site.settings) as log:
        unit = Unit("heater", log)
        for number in range(steps):
            action = pid(readings := plant.readings())
            proposed = propose(readings, action) if propose else action
            when = start + 60 * number
            unit.record(
                TAGS, Step(when, readings, mode, follower.current, "ok", None, proposed, action)
            )
            plant.step(action)


_EXPORTS = {}


def exported(checkpoint):
    """Once for each policy, of which every test's store has a copy."""
    if (weights := checksum(checkpoint)) not in _EXPORTS:
        _EXPORTS[weights] = to_onnx(checkpoint)
    return _EXPORTS[weights]


@functools.lru_cache(16)
def _loaded(file, text):
    return load_pipeline(file)


def stopped(process):
    process.terminate()
    out, _ = process.communicate(timeout=60)
    assert process.returncode == 0, process.said()
    return json.loads(out)


def until(condition, seconds=100):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def _flags(overrides):
    return [f"--set={override}" for override in overrides]
