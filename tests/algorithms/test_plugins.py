"""The manual's own examples of extending rlpipe, run as they are printed."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml
from rlpipe.flows.parameters import resolve
from support.cli import rlpipe as command
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy, metric, same_weights, stop_at

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.errors import InputError, StoppedError

MANUAL = (Path(__file__).parents[2] / "docs/extending.md").read_text("utf-8")


def example(language, word):
    blocks = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    return next(block for block in blocks if word in block)


AWAC, SECTIONS = example("python", "class AWAC"), yaml.safe_load(example("yaml", "awac:AWAC"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "awac.py").write_text(AWAC, "utf-8")
    return tmp_path


def test_awac_goes_through_a_whole_pipeline(folder):
    assert len(AWAC.splitlines()) < 60
    pretrain = SECTIONS["pretrain"] | {"steps": 600, "hooks": [{"hook": "snapshots"}]}
    file = tiny_pipeline(folder, **SECTIONS | {"pretrain": pretrain})
    result = rlpipe.run(file)
    assert result.promote.promoted
    assert result.validate.scores["finetuned"].mean > -3  # the log has -5.9
    assert metric(result.finetune, "weight")
    assert Path(result.pretrain.path, "snapshots/600.safetensors").is_file()
    assert command("export", file, "--out", folder / "awac.onnx").status == 0
    observation = np.float32([[995, 0.2]])
    (action,) = onnxruntime.InferenceSession(folder / "awac.onnx").run(
        ["action"], {"observation": observation}
    )
    served = rlpipe.load_policy(result.promote.policy)(observation)
    np.testing.assert_allclose(action, served, atol=2e-3)


def test_it_resumes_and_its_source_and_settings_identify_its_result(folder, tmp_path_factory):
    def toy(progress=None, store="runs", **more):
        pretrain = SECTIONS["pretrain"] | {"steps": 60, **more}
        return Toy(folder, progress, doors_pipeline, pretrain=pretrain, store=store)

    with pytest.raises(StoppedError):
        toy(stop_at(20)).pretrain()
    resumed = toy().pretrain()
    assert resumed.resumed_from == 20
    assert same_weights(resumed.policy, toy(store="unbroken").pretrain().policy)
    assert toy().pretrain().reused
    assert not same_weights(resumed.policy, toy(temperature=3).pretrain().policy)
    (folder / "awac.py").write_text(AWAC.replace("-(weight", "+(weight"), "utf-8")
    assert not same_weights(resumed.policy, toy().pretrain().policy)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"temperatur": 1}, r"temperatur \(line \d+\): unknown key. Did you mean `temperature`\?$"),
        ({"temperature": -1}, r"pretrain.temperature \(line \d+\): should be greater than 0"),
        ({"steps": 0}, r"pretrain.steps \(line \d+\): should be greater than 0"),
        ({"algorithm": "awac:torch"}, "not a subclass of rlpipe.extend.Loss"),
        ({"algorithm": "absent:AWAC"}, "pretrain.algorithm: cannot import absent:AWAC"),
        ({"algorithm": "awac"}, "should be one of auto, iql, cql"),
    ],
)
def test_its_settings_are_checked_like_ours(folder, section, message):
    with pytest.raises(InputError, match=message):
        load_pipeline(tiny_pipeline(folder, pretrain=SECTIONS["pretrain"] | section))


@pytest.fixture
def installed(tmp_path_factory, monkeypatch):
    """A package that offers `awac`, and leaves a file behind when it is imported."""
    site = tmp_path_factory.mktemp("site")
    name = f"awac_{site.name}"
    (site / f"{name}.py").write_text(f"{AWAC}\nopen(__file__ + '.imported', 'w').close()", "utf-8")
    (info := site / "awac-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: awac\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[rlpipe.algorithms]\nawac = {name}:AWAC\n")
    monkeypatch.syspath_prepend(site)
    return name, site / f"{name}.py.imported"


def test_an_entry_point_names_it_too(tmp_path, installed):
    result = Toy(tmp_path, pretrain={"algorithm": "awac", "steps": 20}).pretrain()
    assert metric(result, "weight")
    assert installed[1].exists()


@pytest.mark.parametrize(
    "override",
    ["pretrain.algorithm=awac", "finetune.algorithm=%s:AWAC", "pretrain={algorithm: awac}"],
)
def test_a_deployments_overrides_import_nothing(tmp_path, installed, override):
    name, trace = installed
    with pytest.raises(InputError, match="overrides cannot set"):
        load_pipeline(
            *resolve(str(tiny_pipeline(tmp_path)), [override.replace("%s", name)], deployed=True)
        )
    assert not trace.exists()


def test_they_may_give_a_plugin_numbers_but_no_text(folder):
    file = tiny_pipeline(folder, **SECTIONS)
    assert (
        load_pipeline(
            *resolve(str(file), ["pretrain.temperature=2"], deployed=True)
        ).pretrain.temperature
        == 2
    )
    for override in ("pretrain.backbone=os:system", "pretrain.beta=[os:system]"):
        with pytest.raises(InputError, match="overrides cannot set"):
            load_pipeline(*resolve(str(file), [override], deployed=True))


def test_a_hook_adds_a_term_to_the_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sections = {"network": {"hidden": [64]}, "pretrain": {"steps": 600, "eval_interval": 0}}
    plain = rlpipe.run(tiny_pipeline(tmp_path, **sections), until="pretrain").pretrain.policy
    exec(example("python", "small_actions"), names := {})
    names["trainer"].save_policy("held.safetensors")

    def push(policy):
        return abs(rlpipe.load_policy(policy)([990, 0.2])[0] - 50)

    assert push("held.safetensors") < 3 < push(plain)
    assert names["trainer"].metrics.points["action_size"]
