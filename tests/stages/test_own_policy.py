"""A function, an ONNX file or another library's model in the place of a checkpoint."""

import io
import pickle
import runpy
import sys
import textwrap

import numpy as np
import onnxruntime
import pytest
import torch
from rlpipe.flows.parameters import resolve
from support.cli import rlpipe as command
from support.lagging import lagging_pipeline
from support.toy import doors_pipeline, tiny_pipeline

import rlpipe
from rlpipe.config.load import load_pipeline

MINE = """
from dataclasses import dataclass

def timid(observation):
    return [50 - 2 * (observation[0] - 1000), 0]

def door(observation):
    return 1 + round((observation[0] - 990) / 10)

class PI:
    error = None

    def __call__(self, tags):
        error, before = tags["wanted"] - tags["level"], self.error
        self.error = error
        return tags["valve"] + 0.1 * error + 0.3 * (0 if before is None else error - before)

@dataclass
class Tuned:
    gain: float

    def __call__(self, observation):
        return [50 - self.gain * (observation[0] - 1000), 0]

tuned = Tuned(2)

def broken(observation):
    return [1, 2, 3]
"""
SEEN = np.float32([[993, 0.2], [1000, 0.5], [1006, 0.1]])
BRIEF = {"episodes": 10, "steps": 400}


def timid(observations):
    return np.stack([50 - 2 * (observations[:, 0] - 1000), 0 * observations[:, 0]], 1)


def pipeline(folder, start="mine:timid", make=tiny_pipeline, **sections):
    finetune = {"from": start} | sections.pop("finetune", {})
    file = make(folder, **{"finetune": finetune, "imitation": BRIEF, "gate": {}} | sections)
    (folder / "mine.py").write_text(MINE)
    return file


def write_onnx(file, weight, bias, rows=1):
    layer = torch.nn.Linear(*np.shape(weight)[::-1])
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    torch.onnx.export(layer, (torch.zeros(rows, layer.in_features),), file, dynamo=False)
    return file


def timid_onnx(folder):
    return write_onnx(folder / "timid.onnx", [[-2.0, 0], [0, 0]], [2050.0, 0])


@pytest.mark.parametrize("log", [True, False], ids=["with a log", "without"])
def test_fine_tuning_starts_as_good_as_a_function_and_is_promoted_over_it(tmp_path, log):
    finetune = {"frames": 800, "eval_interval": 400, "eval_episodes": 20, "critic_warmup": 100}
    data = {} if log else {"data": None}
    file = pipeline(tmp_path, finetune=finetune, gate={"must_beat_baseline": True}, **data)
    result = rlpipe.run(file)
    copied = rlpipe.load_policy(result.pretrain.policy)(SEEN)
    assert (np.abs(copied - timid(SEEN)) < [1.5, 0.06]).all()  # of ranges of 100 and 4
    scores = result.validate.scores
    assert scores["pretrained"].mean == pytest.approx(scores["baseline"].mean, rel=0.03)
    assert (result.promote.outcome, result.promote.candidate) == ("promoted", "finetuned")
    assert command("export", file, "--out", tmp_path / "new.onnx").status == 0
    served = onnxruntime.InferenceSession(tmp_path / "new.onnx").run(None, {"observation": SEEN})
    np.testing.assert_allclose(
        served[0], rlpipe.load_policy(result.promote.policy)(SEEN), atol=1e-2
    )
    assert rlpipe.run(file).pretrain.reused
    (tmp_path / "mine.py").write_text(MINE.replace("2 *", "3 *"))
    assert not command("run", file, "--dry-run", "--json").json["pretrain"]["reused"]


def test_a_pi_controller_is_copied_in_a_learned_simulator(tmp_path):
    simulator = {"lags": 5, "members": 2, "judges": 2, "steps": 20}
    file = pipeline(tmp_path, "mine:PI", lagging_pipeline, env=None, simulator=simulator)
    copy = rlpipe.load_controller(command("pretrain", file, "--json").json["policy"])
    mine, valve = runpy.run_path(tmp_path / "mine.py")["PI"](), 50.0
    for level in [50, 50.5, 50.2, 49.5, 49.8]:
        tags = {"level": level, "wanted": 52, "valve": valve}
        valve = mine(tags)
        assert copy.step(tags).action["valve"] == pytest.approx(valve, abs=0.02)
    judged = command("validate", file, "--from=mine:PI", "--json").json["scores"]
    assert judged["pretrained"]["mean"] == pytest.approx(judged["baseline"]["mean"])
    bptt = "finetune={from: 'mine:PI', algorithm: bptt, steps: 2, horizon: 8, batch_size: 8}"
    scores = rlpipe.run(file, [bptt]).validate.scores
    assert scores["pretrained"].mean == pytest.approx(scores["baseline"].mean, rel=0.02)


def test_an_object_that_has_no_hash_can_be_a_candidate(tmp_path):
    file = pipeline(tmp_path, "mine:tuned")
    scores = command("validate", file, "--from=mine:tuned", "--json").json["scores"]
    assert scores["pretrained"]["mean"] == pytest.approx(scores["baseline"]["mean"])


def test_choices_are_copied_too(tmp_path):
    file = pipeline(tmp_path, "mine:door", doors_pipeline)
    copy = rlpipe.load_policy(command("pretrain", file, "--json").json["policy"])
    assert copy(np.float32([[990, 0], [1000, 0.4], [1010, 0.9]])).tolist() == [1, 2, 3]


def test_a_poor_copy_and_a_memory_that_it_lacks_are_told(tmp_path):
    file = pipeline(tmp_path / "a", imitation={"episodes": 2, "steps": 4})
    assert "The copy of mine:timid returns" in command("pretrain", file).err
    file = pipeline(tmp_path / "b", "mine:PI", lagging_pipeline, history=1)
    assert "set `history`" in command("pretrain", file, "--set=imitation.steps=4").err


def test_on_a_real_system_only_the_user_s_own_policy_runs(tmp_path):
    file = pipeline(tmp_path, env={"real": True})
    with (tmp_path / "toy_line.py").open("a") as module:
        module.write("\nTAKEN, step = [], Line.step\n")
        module.write("Line.step = lambda self, a: TAKEN.append(a[1]) or step(self, a)\n")
    assert command("pretrain", file, "--set=env.subprocesses=false").status == 0
    assert sys.modules["toy_line"].TAKEN[-100:] == [0] * 100
    assert len(sys.modules["toy_line"].TAKEN) < 150  # Ten episodes, and the check of the `env`.


@pytest.mark.parametrize("form", ["function", "onnx"])
def test_it_is_recorded_and_validated_as_it_is(tmp_path, form):
    file = pipeline(tmp_path, None, gate={"baseline": "mine:timid"})
    name = "mine:timid" if form == "function" else timid_onnx(tmp_path)
    out = tmp_path / "recorded.npz"
    assert command("record", file, "--policy", name, "--episodes=3", "--out", out).status == 0
    with np.load(out) as log:
        np.testing.assert_allclose(log["actions"], timid(log["observations"]), atol=1e-2)
    scores = command("validate", file, "--from", name, "--json").json["scores"]
    assert scores["pretrained"]["mean"] == pytest.approx(scores["baseline"]["mean"], abs=1e-3)
    assert "`finetune.from: " in command("promote", file, "--from", name).err


def test_fine_tuning_alone_starts_from_an_onnx_file(tmp_path):
    file = pipeline(tmp_path, None, finetune={"frames": 10, "eval_episodes": 1})
    result = command("finetune", file, "--from", timid_onnx(tmp_path), "--json").json
    assert (np.abs(rlpipe.load_policy(result["policy"])(SEEN) - timid(SEEN)) < [2, 0.1]).all()


def test_an_onnx_file_may_score_the_choices(tmp_path):
    file = pipeline(tmp_path, None, doors_pipeline, gate={"baseline": "mine:door"})
    slopes, offsets = [[-1.0, 0], [0, 0], [1, 0], [0, 0]], [995.0, 0, -1005, -9]
    scorer = write_onnx(tmp_path / "doors.onnx", slopes, offsets)
    scores = command("validate", file, "--from", scorer, "--json").json["scores"]
    assert scores["pretrained"]["mean"] == scores["baseline"]["mean"] == 10


def test_rlpipe_s_own_export_keeps_its_history(tmp_path):
    file = pipeline(tmp_path, None, lagging_pipeline, pretrain={"steps": 20, "eval_interval": 0})
    checkpoint = command("pretrain", file, "--json").json["policy"]
    assert command("export", file, "--from", checkpoint, "--out", tmp_path / "a.onnx").status == 0
    rival = f"--set=gate.baseline={checkpoint}"
    scores = command("validate", file, "--from", tmp_path / "a.onnx", rival, "--json").json[
        "scores"
    ]
    assert scores["pretrained"]["mean"] == pytest.approx(scores["baseline"]["mean"], rel=1e-4)


def test_what_does_not_fit_is_named(tmp_path):
    file = pipeline(tmp_path)
    (tmp_path / "text.onnx").write_text("no model")
    write_onnx(tmp_path / "wide.onnx", [[0.0] * 5] * 2, [0.0, 0])
    for start, message in {
        "mine:broken": "finetune.from: mine:broken returned [1, 2, 3]",
        "mine:absent": "finetune.from: cannot import mine:absent",
        "absent.onnx": "finetune.from: cannot read absent.onnx",
        "text.onnx": "finetune.from: cannot read text.onnx",
        "wide.onnx": "and the observation is 2 values",
    }.items():
        outcome = command("run", file, f"--set=finetune.from={start}")
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err


@pytest.mark.parametrize(
    "override",
    [
        "finetune.from=mine:timid",
        "finetune.from=timid.onnx",
        "finetune={from: 'mine:timid'}",
        "rehearse.from=mine:timid",
        "gate.baseline=mine:timid",
    ],
)
def test_a_deployment_cannot_name_one(tmp_path, override):
    with pytest.raises(rlpipe.InputError, match="deployment's overrides cannot set"):
        load_pipeline(*resolve(str(tiny_pipeline(tmp_path)), [override], deployed=True))


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_another_library_s_checkpoint_is_named_and_never_opened(tmp_path):
    trap = Trap(tmp_path / "opened")
    torch.save(trap, weights := io.BytesIO())
    contents = {
        "a PyTorch file": weights.getvalue(),
        "a d3rlpy model": pickle.dumps({"torch": weights.getvalue(), "config": trap}),
        "a pickle": pickle.dumps(trap),
    }
    for what, content in contents.items():
        (tmp_path / "model").write_bytes(content)
        outcome = command("run", pipeline(tmp_path, "model"))
        assert (outcome.status, f"is {what}, and not" in outcome.err) == (2, True), outcome.err
        assert "def act(observation):" in outcome.err
    assert not trap.file.exists()


def test_the_lines_that_are_shown_wrap_a_stable_baselines_model(tmp_path, monkeypatch):
    sb3 = pytest.importorskip("stable_baselines3")
    model = sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [8]})
    model.save(tmp_path / "sac.zip")
    monkeypatch.chdir(tmp_path)
    record = ["record", "Pendulum-v1", "--episodes=1", "--out=log.npz", "--policy"]
    message, _, lines = command(*record, "sac.zip").err.partition("in its place:\n")
    assert "sac.zip is a Stable-Baselines3 model" in message
    (tmp_path / "my_policy.py").write_text(textwrap.dedent(lines))
    assert command(*record, "my_policy:act").status == 0
    with np.load("log.npz") as log:
        expected = model.predict(log["observations"], deterministic=True)[0]
        np.testing.assert_allclose(log["actions"], expected, atol=1e-5)
