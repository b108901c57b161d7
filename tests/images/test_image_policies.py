import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from starlette.testclient import TestClient
from support.cli import rlpipe
from support.spot import Spot, spot_pipeline
from support.training import Toy, same_weights, stop_at

from rlpipe import InputError, load_controller, load_policy, run
from rlpipe.config.load import load_pipeline
from rlpipe.errors import StoppedError
from rlpipe.policy.controller import LiveController
from rlpipe.policy.export import to_onnx
from rlpipe.policy.exported import ExportedPolicy
from rlpipe.serving.follower import Follower
from rlpipe.serving.host import build_app
from rlpipe.serving.step_log import StepLog
from rlpipe.store.store import open_store

AMOUNTS = {"discrete": False}


@pytest.mark.parametrize(
    ("algorithm", "task", "skill", "least"),
    [
        ("bc", {"layout": "grey"}, 0.7, 9.5),
        ("iql", {"layout": "first"}, 0, 9.5),
        ("cql", {"layout": "dict"}, 0, 9.5),
        ("cql", AMOUNTS, 0, 7.5),
    ],
)
def test_pretraining_learns_from_pixels(tmp_path, algorithm, task, skill, least):
    more = {"penalty": 0.1} if algorithm == "cql" else {}
    more |= {"samples": 2, "steps": 400} if task == AMOUNTS else {}
    pretrain = {"algorithm": algorithm} | more
    toy = Toy(tmp_path, None, spot_pipeline, task=task, skill=skill, pretrain=pretrain)
    assert toy.score(toy.pretrain().policy) > least


@pytest.mark.parametrize(
    ("algorithm", "task", "frames", "least"), [("dqn", {}, 150, 9.5), ("sac", AMOUNTS, 400, 7.5)]
)
def test_fine_tuning_learns_from_pixels_with_no_log(tmp_path, algorithm, task, frames, least):
    finetune = {"algorithm": algorithm, "frames": frames, "random_frames": 50}
    sections = {"data": None, "pretrain": None, "finetune": finetune}
    toy = Toy(tmp_path, None, spot_pipeline, task=task, **sections)
    assert toy.score(toy.finetune().policy) > least


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    """It can know the side of every second step only from the frame before."""
    task = {"layout": "dict", "fades": True}
    file = spot_pipeline(tmp_path_factory.mktemp("spot"), task, history=2, pretrain={"steps": 200})
    return file, task, run(file)


def test_stacked_frames_go_through_every_stage_to_a_champion_that_beats_the_log(champion):
    _, _, result = champion
    assert result.promote.promoted
    assert result.validate.scores["pretrained"].mean > 9.5
    assert result.validate.scores["finetuned"].mean > 9.5


def test_a_stopped_stage_resumes_to_the_same_weights_and_its_frames_are_a_log(tmp_path):
    sections = {"history": 2, "pretrain": {"steps": 5}, "finetune": {"frames": 45, "guard": None}}
    sections |= {"network": {"hidden": [64]}}  # which takes the kernel and the tape
    whole = Toy(tmp_path / "whole", None, spot_pipeline, **sections)
    start = whole.pretrain().checkpoint
    stopped = Toy(tmp_path / "stopped", stop_at(25), spot_pipeline, **sections)
    with pytest.raises(StoppedError):
        stopped.finetune(start)
    resumed = stopped.finetune(start)
    assert resumed.resumed_from == 25
    assert same_weights(resumed.policy, whole.finetune().policy)
    both = Toy(tmp_path / "both", None, spot_pipeline, data={"path": ["log.hdf5", resumed.path]})
    assert len(both.dataset.filled(both.dataset.table[:, both.dataset.layout.next_stored])) == 445


def as_png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()


def test_host_takes_an_image_as_a_file_or_as_numbers(champion):
    file, task, result = champion
    settings, env = load_pipeline(file), Spot(**task)
    follower = Follower(
        settings, open_store(settings.resolve(settings.store)), lambda policy, _: to_onnx(policy)
    )
    follower.refresh()
    controller, seen = load_controller(result.promote.policy), env.reset(seed=1)[0]
    with StepLog(settings) as log, TestClient(build_app(settings, follower, log, None)) as client:

        def post(camera):
            readings = {"age": seen["age"].tolist(), "camera": camera}
            return client.post("/step", json={"readings": readings})

        for encode in (as_png, np.ndarray.tolist) * 4:
            for wrong in ("no picture", as_png(seen["camera"][1:]), (seen["camera"] / 2).tolist()):
                assert post(wrong).json()["error"].startswith("readings.camera: ")
            answer = post(encode(seen["camera"])).json()
            assert answer["action"] == controller.step(seen).action == {"action[0]": env.right}
            seen = env.step(answer["action"]["action[0]"])[0]
        lost = post(None).json()
        assert (lost["status"], lost["action"]) == ("fallback", answer["action"])
        env.reset(seed=2)
        inputs = [
            {"name": "observation", "datatype": "FP32", "shape": [1, 1], "data": [0]},
            {"name": "image", "datatype": "UINT8", "shape": [1, 24, 24, 3]}
            | {"data": env.observe()["camera"].ravel().tolist()},
        ]
        outputs = client.post("/v2/models/toy/infer", json={"inputs": inputs}).json()["outputs"]
        assert outputs[0]["data"] == [env.right]
    assert log.written == 9
    assert rlpipe("review", file).status == 0


@pytest.mark.parametrize("layout", ["first", "grey"])
def test_the_export_takes_the_cameras_own_bytes(tmp_path, layout):
    task = AMOUNTS | {"layout": layout}
    toy = Toy(tmp_path, None, spot_pipeline, task=task, images={"size": 7}, pretrain={"steps": 3})
    checkpoint = Path(toy.pretrain().policy)
    images = np.stack([Spot(**task).reset(seed=seed)[0] for seed in range(5)])
    exported, wanted = ExportedPolicy(to_onnx(checkpoint)), load_policy(checkpoint)(images)
    assert np.ptp(wanted) > 1e-4
    np.testing.assert_allclose(exported.run({"image": images})["action"], wanted, atol=1e-6)
    answer = LiveController(exported).step(images[0])
    assert answer.action["action[0]"] == pytest.approx(wanted[0, 0], abs=1e-6)
    with pytest.raises(InputError, match="whole numbers from 0 to 255"):
        load_policy(checkpoint)(images / 255)


def test_with_no_environment_the_estimate_sees_the_gain_and_states_its_doubt(tmp_path):
    file = spot_pipeline(
        tmp_path,
        env=None,
        finetune=None,
        validation={"fqe": {"steps": 200, "hidden": [32], "batch_size": 64}},
    )
    found = run(file).validate
    assert found.scores["pretrained"].low > found.scores["baseline"].high
    assert not found.trusted


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"simulator": {}}, "`simulator` cannot predict"),
        ({"history": "auto"}, "`history: auto`"),
        ({"env": None, "finetune": None, "validation": {"estimator": "dynamics"}}, "dynamics"),
        ({"gate": {"baseline": "spot:Spot"}}, "gate.baseline"),
    ],
)
def test_what_does_not_apply_to_images_is_refused_before_training(tmp_path, sections, cause):
    file = spot_pipeline(tmp_path, **sections)
    for command in ("run", "fit" if "simulator" in sections else "pretrain"):
        outcome = rlpipe(command, file)
        assert "The observations have images" in outcome.err
        assert cause in outcome.err
    assert [each.name for each in tmp_path.glob("runs/_artifacts/*")] == ["ingest"]
