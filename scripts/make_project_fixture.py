"""Write a user's folder as this release leaves it: python scripts/make_project_fixture.py

It holds pipeline files, their code and logs, and a store with finished runs and stages that were
stopped half-way. Every later version must open all that, so a released fixture is never replaced.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import yaml

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.errors import StoppedError
from rlpipe.operations.run import run_pipeline
from rlpipe.pipeline import run_of

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from support import spot  # noqa: E402
from support.lagging import lagging_pipeline  # noqa: E402
from support.service import LOGGED, Site, serve  # noqa: E402
from support.toy import tiny_pipeline, write_log  # noqa: E402
from support.training import stop_at  # noqa: E402

OBSERVATIONS = [[990.0, 0.0], [997.5, 0.3], [1000.0, 0.5], [1004.0, 0.9], [1015.0, 1.0]]
HOOKS = [
    {"hook": "validation_reward", "interval": 20, "episodes": 2},
    {"hook": "early_stopping", "patience": 50},
    {"hook": "log", "timings": False},
    {"hook": "snapshots", "interval": 20, "keep": 1},
]
FINISHED = {
    "played": {},
    "continued": {"finetune": {"from": "champion"}},
    "estimated": {"env": None, "validation": {"holdout": 0.3, "fqe": {"steps": 50}}},
}
PPO = {"algorithm": "ppo", "rollout": 20, "batch_size": 10, "epochs": 2, "proximal_rate": 0.1}
STOPPED = {
    "sac": (55, {"finetune": {"hooks": HOOKS, "floor": {"min_return": -100}}}),
    "td3": (55, {"finetune": {"algorithm": "td3", "critic_warmup": 10}}),
    "rebrac": (55, {"recipe": "rebrac", "finetune": {"critic_warmup": 10}}),
    "ppo": (55, {"finetune": PPO}),
    "cql": (20, {"pretrain": {"algorithm": "cql", "steps": 60}, "finetune": None}),
}


def write_pipeline(folder: Path, name: str, sections: dict) -> Path:
    small = {"network": {"hidden": [8]}, "pretrain": {"steps": 40}, "validation": {"episodes": 4}}
    file = tiny_pipeline(folder, name=name, **small | sections)
    document = yaml.safe_load(file.read_text())
    file.unlink()
    file = folder / f"{name}.yaml"
    file.write_text(yaml.safe_dump(document))
    return file


def with_controllers(folder: Path) -> dict:
    """A plant with a history, limits and a learned simulator, and a camera. Each has a folder."""
    small = {"network": {"hidden": [8]}, "pretrain": {"steps": 40}, "validation": {"episodes": 4}}
    plant = small | {"env": None, "limits": {"valve": {"max_move": 4}, "level": {"max": 70}}}
    plant["simulator"] = {"members": 2, "judges": 2, "steps": 30, "hidden": 8}
    plant["finetune"] = {"frames": 40, "guard": None, "eval_interval": 0}
    levels = [{"level": 50 + n / 2, "wanted": 55, "valve": 50 + n} for n in range(6)]
    images = [spot.Spot().reset(seed=seed)[0].tolist() for seed in range(2)]
    camera = small | {"finetune": None, "task": {"discrete": False}}
    cases = {
        "plant": (lagging_pipeline(folder / "plant", **plant), levels),
        "camera": (spot.spot_pipeline(folder / "camera", **camera), images),
    }
    for unused in ("plant/log.hdf5", "plant/toy_line.py", "camera/toy_line.py"):
        (folder / unused).unlink()
    spot.write_log(folder / "camera" / "log.hdf5", episodes=4, discrete=False)
    expected = {}
    for name, (file, readings) in cases.items():
        result = rlpipe.run(file)
        controller = rlpipe.load_controller((result.finetune or result.pretrain).policy)
        expected[name] = [(each, controller.step(each).action) for each in readings]
    return expected


def write_service_log(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        site = Site.train(Path(name))
        site.promote("first")
        serve(site, LOGGED, steps=40)
        site.change(data={"path": "service/*"})
        shutil.copytree(site.folder / "service", folder / "service")
        shutil.copy(site.file, folder)


def main() -> None:
    target = TESTS / "releases" / "fixtures" / version("rlpipe")
    nameless = mock.patch("socket.gethostname", return_value="fixture")
    expected = {}
    with tempfile.TemporaryDirectory() as name, nameless:
        folder = Path(name)
        write_log(folder / "log.hdf5", episodes=20)
        for name, sections in FINISHED.items():
            rlpipe.run(write_pipeline(folder, name, sections))
        for name, (step, sections) in STOPPED.items():
            file = write_pipeline(folder, name, sections)
            unbroken = rlpipe.run(file, ["store=unbroken"])
            last = unbroken.finetune or unbroken.pretrain
            actions = rlpipe.load_policy(last.policy)(np.array(OBSERVATIONS)).tolist()
            expected[name] = {"actions": actions, "curve": last.curve}
            with suppress(StoppedError):
                run_pipeline(run_of(load_pipeline(file), stop_at(step)))
        controllers = with_controllers(folder)
        write_service_log(folder / "served")
        shutil.rmtree(target, ignore_errors=True)
        unwanted = shutil.ignore_patterns("*.html", "unbroken", "__pycache__")
        shutil.copytree(folder, target, ignore=unwanted)
    expected = {"observations": OBSERVATIONS, "stopped": expected, "controllers": controllers}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    print(target)


if __name__ == "__main__":
    main()
