"""The manual's examples run as they stand, on smaller budgets."""

import contextlib
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml
from support.cli import rlpipe
from support.contest import Contest
from support.judge import brief_judge
from support.manual import ROOT, examples
from support.words import words_pipeline

NEVER_END = ("host", "connect", "serve", "deploy")
"""They need a server, or are one. tests/serving and tests/flows run them."""
SMALL = {
    "pendulum": {
        "pretrain": {"steps": 50, "eval_interval": 0},
        "finetune": {"frames": 50, "eval_interval": 0, "guard": None},
        "validation": {"episodes": 4},
    },
    "spread": {
        "data": {"path": str(ROOT / "datasets/team.parquet")},
        "pretrain": {"steps": 10, "eval_interval": 0},
        "finetune": None,
        "validation": {"episodes": 2},
    },
    "heater": {
        "history": 12,
        "gate": {"margins": {"gain": 1, "delay": 1}},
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
        if first == "init":
            shrink(Path(rest[0], "pipeline.yaml"))


@brief_judge()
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


def test_the_readme(tmp_path):
    names = follow("README.md", tmp_path)
    assert names["result"].validate.reused
    assert -2 <= names["action"].item() <= 2


@pytest.mark.parametrize(
    ("page", "check"),
    [
        ("commands", lambda names: -2 <= names["action"].item() <= 2),
        ("environments", lambda names: names["steps"]["action"].shape == (100, 1)),
        ("logs", lambda _: rlpipe("inspect", "monday.parquet", "--json").json["episodes"] == 3),
    ],
)
def test_a_pages_python(pendulum, monkeypatch, page, check):
    monkeypatch.chdir(pendulum[0])
    assert check(follow(f"docs/{page}.md", pendulum[0], ["python"]))


def test_the_page_on_history(heater):
    assert follow("docs/history.md", heater[0], ["python"])["answer"].status == "ok"


def test_the_page_on_teams(tmp_path):
    (tmp_path / "pipeline.yaml").write_text(examples("docs/teams.md", language="yaml")[0].text)
    shrink(tmp_path / "pipeline.yaml")
    actions = follow("docs/teams.md", tmp_path, ["python"])["actions"]
    assert set(actions) == {"agent_0", "agent_1", "agent_2"}


def test_the_page_on_language(tmp_path):
    words_pipeline(tmp_path, pretrain={"steps": 2}, finetune=None)
    names = follow("docs/language.md", tmp_path, ["python"])
    assert isinstance(names["policy"]("a"), str)
    assert names["reward"]("Largest of 3 7:", " 7", {"answer": "7"}) == 1


def test_the_page_on_a_policy_of_your_own(tmp_path):
    examples("docs/own-policy.md", language="python")[0].save(tmp_path)
    (tmp_path / "pipeline.yaml").write_text(examples("docs/own-policy.md", language="yaml")[0].text)
    log = tmp_path / "log.npz"
    recorded = rlpipe(
        "record", tmp_path, "--policy", "my_policy:act", "--episodes", 5, "--out", log
    )
    assert recorded.status == 0, recorded.err
    assert rlpipe("inspect", log, "--json").json["mean_return"] > -400  # Random: about -1,200.


def test_the_page_on_validation(tmp_path):
    controller = follow("docs/validation.md", tmp_path, ["python"])["PI"]()
    readings = [{"temp": temp, "temp_sp": 60, "power": 50} for temp in (50, 51)]
    assert [controller(each) for each in readings] == pytest.approx([50.3, 49.47])


def test_the_page_on_estimates(tmp_path):
    examples("docs/estimates.md", language="python")[0].save(tmp_path)
    scores = Contest(tmp_path).validate((0.5, 3), "env=null", "validation.estimator=direct:Direct")
    assert (scores.method, scores.candidate) == ("direct:Direct", "finetuned")
