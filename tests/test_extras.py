"""A user without an extra pays nothing for it, and is told what to install."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import rlpipe
from support.toy import tiny_pipeline

DATASETS = Path(__file__).resolve().parents[1] / "datasets"


@pytest.mark.parametrize(
    ("example", "library", "extra"),
    [("team", "pettingzoo", "marl"), ("language", "transformers", "llm")],
)
def test_the_missing_extra_is_named(tmp_path, monkeypatch, example, library, extra):
    command = ["run", DATASETS / f"{example}.yaml", "--dry-run", f"--set=store={tmp_path}"]
    assert rlpipe(*command).status == 0
    monkeypatch.setitem(sys.modules, library, None)
    outcome = rlpipe(*command)
    assert outcome.status == 2
    assert f"the `{extra}` extra" in outcome.err
    assert f"'{library}" in outcome.err.partition("pip install")[2]


def test_a_misspelt_kind_is_the_only_mistake_named():
    outcome = rlpipe("run", DATASETS / "language.yaml", "--set=kind=Language")
    assert "Did you mean `language`?" in outcome.err
    assert "unknown key" not in outcome.err


def test_a_control_run_imports_nothing_of_the_other_kinds(tmp_path):
    file = tiny_pipeline(tmp_path, pretrain={"steps": 1}, finetune={"frames": 1})
    script = "import sys, rlpipe; rlpipe.run(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, file], text=True).split()
    others = ("transformers", "peft", "pettingzoo", "rlpipe.team", "rlpipe.language")
    assert "torch" in imported
    assert [name for name in imported if name.startswith(others)] == []
