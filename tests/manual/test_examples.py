"""The manual's examples run as they stand, on smaller budgets."""

import contextlib
import runpy
import shutil
import sys
from unittest.mock import patch

import pytest
import yaml
from support.cli import rlpipe
from support.manual import ROOT, examples

NEVER_END = ("host", "connect", "serve", "deploy")
"""They need a server, or are one. tests/serving and tests/flows run them."""
SMALL = {
    "pendulum": {
        "pretrain": {"steps": 50, "eval_interval": 0},
        "finetune": {"frames": 50, "eval_interval": 0, "guard": None},
        "validation": {"episodes": 4},
    },
    "heater": {
        "history": 12,
        "simulator": {"lags": 12, "members": 2, "judges": 3, "steps": 50},
        "finetune": {"steps": 25, "horizon": 48, "batch_size": 32},
    },
}


def shrink(file):
    document = yaml.safe_load(file.read_text())
    for key, value in SMALL[document["name"]].items():
        document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    file.write_text(yaml.safe_dump(document))


def run_command(program, first, *rest):
    if program == "python":
        with patch.object(sys, "argv", [first, *rest]):
            runpy.run_path(str(ROOT / first), run_name="__main__")
    elif program == "rlpipe" and first not in NEVER_END:
        outcome = rlpipe(first, *rest)
        assert outcome.status == 0, outcome.err


def follow(page, folder, languages=("yaml", "sh", "python")):
    """Does what the page says from top to bottom, and gives the names that its Python set."""
    names = {}
    with contextlib.chdir(folder), patch.object(sys, "path", [str(folder), *sys.path]):
        for example in (each for each in examples(page) if each.language in languages):
            if example.file:
                example.save(folder)
            if example.language == "python":
                exec(compile(example.text, str(example), "exec"), names)
            elif example.language == "sh":
                for command in example.commands:
                    run_command(*command)
            elif example.file:
                shrink(folder / example.file)
    return names


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    return folder, follow("docs/with-a-simulator.md", folder)


@pytest.fixture(scope="module")
def heater(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heater")
    return folder, follow("docs/with-a-plant.md", folder)


def test_the_guide_with_a_simulator(pendulum):
    _, names = pendulum
    assert names["result"].finetune.reused
    assert -2 <= names["action"].item() <= 2


def test_the_guide_with_a_plant(heater):
    _, names = heater
    assert names["result"].promote.version == 1
    assert names["answer"].status == "ok"
    assert names["answer"].action["power"] > 51.5  # It is too cold.


def test_the_guide_to_production(heater, tmp_path):
    folder = shutil.copytree(heater[0], tmp_path / "heater")
    follow("docs/in-production.md", folder)
    assert (folder / "policy.onnx").is_file()
    assert yaml.safe_load((folder / "runs/heater/champion.json").read_text())["version"] is None
