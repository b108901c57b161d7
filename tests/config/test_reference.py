"""The reference page and the JSON Schema say what the settings classes say."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from rlpipe.config import schema
from rlpipe.config.control import ControlPipeline
from rlpipe.config.pipeline import KINDS, pipeline_class

ROOT = Path(__file__).resolve().parents[2]
BASE = {"name": "a", "env": "Pendulum-v1", "data": {"path": "log.csv"}}


def test_both_are_current(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/make_reference.py", tmp_path], check=True)
    for name in ("pipeline-file.md", "pipeline.schema.json"):
        kept, fresh = ((folder / name).read_bytes() for folder in (ROOT / "docs", tmp_path))
        assert kept == fresh, "Run `python scripts/make_reference.py`."


def test_every_key_is_explained():
    page = (ROOT / "docs/pipeline-file.md").read_text("utf-8")
    assert [line for line in page.splitlines() if line.endswith("|  |")] == []
    keys = {path[-1] for kind in KINDS for path in schema.all_paths(pipeline_class(kind))}
    assert {key for key in keys if f"| `{key}` |" not in page} == set()


@pytest.fixture(scope="module")
def checker():
    document = json.loads((ROOT / "docs/pipeline.schema.json").read_text("utf-8"))
    jsonschema.Draft202012Validator.check_schema(document)
    return jsonschema.Draft202012Validator(document)


def test_the_schema_takes_our_own_pipeline_files(checker):
    for file in [*ROOT.glob("datasets/*.yaml"), ROOT / "rlpipe/sample/pipeline.yaml"]:
        checker.validate(yaml.safe_load(file.read_text("utf-8")))


@pytest.mark.parametrize(
    ("change", "valid"),
    [
        ({"pretrain": {"steps": 5}, "finetune": None}, True),
        ({"recipe": "cal_ql", "finetune": {"penalty": 2}}, True),
        ({"finetune": {"algorithm": "ppo", "hooks": [{"hook": "custom", "class": "a:B"}]}}, True),
        ({"env": {"factory": "a:b"}, "loggers": {"mlflow": {}}}, True),
        ({"sed": 1}, False),
        ({"gamma": 1}, False),
        ({"pretrain": {"steps": 0}}, False),
        ({"finetune": {"algorithm": "ppo", "offline_fraction": 0.5}}, False),
        ({"finetune": {"hooks": [{"hook": "nothing"}]}}, False),
    ],
)
def test_the_schema_agrees_with_the_settings(checker, change, valid):
    assert checker.is_valid(BASE | change) == valid
    if valid:
        ControlPipeline.model_validate(BASE | change)
    else:
        with pytest.raises(ValueError, match="validation error"):
            ControlPipeline.model_validate(BASE | change)
