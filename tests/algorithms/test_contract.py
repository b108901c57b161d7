"""Every algorithm must learn, export and resume exactly, on the kinds of action that it takes."""

import numpy as np
import onnxruntime
import pytest
from support.panel import panel_pipeline
from support.toy import doors_pipeline, tiny_pipeline
from support.training import Toy, stop_at

import rlpipe
from rlpipe.config import schema
from rlpipe.config.algorithms import AutoSettings
from rlpipe.config.control import ControlPipeline
from rlpipe.errors import StoppedError
from rlpipe.policy.export import to_onnx
from rlpipe.stages.fit import fit
from rlpipe.training.handoff import Inputs

# Random actions score -5.9 and 4.6. The Doors log's own player scores 7.8.
TASKS = {
    "continuous": (tiny_pipeline, -2.0),
    "discrete": (doors_pipeline, 10.0),
    "mixed": (panel_pipeline, -1.5),
}
# These share their loss with another stage or algorithm, or are tested in tests/plant.
ONE_KIND = {
    ("pretrain", "bc"): "discrete",
    ("pretrain", "clone"): "continuous",
    ("finetune", "iql"): "continuous",
    ("finetune", "cql"): "discrete",
    ("finetune", "a2c"): "mixed",
    ("finetune", "reinforce"): "discrete",
    ("finetune", "bptt"): "continuous",
}
KINDS = {
    (stage, section.model_fields["algorithm"].default): section.actions
    for stage in ("pretrain", "finetune")
    for section in schema.sections_among(schema.types_at(ControlPipeline, (stage,)))
    if not issubclass(section, AutoSettings)  # It chooses among the others.
} | {key: (kind,) for key, kind in ONE_KIND.items()}
ON_POLICY = {"frames": 1200, "rollout": 24, "envs": 8, "learning_rate": 3e-2}
BUDGETS = {
    "iql": {"beta": 20},
    "cql": {"samples": 2, "penalty": 0.3},
    "td3_bc": {"value_weight": 25},
    "rebrac": {"deviation": 3},
    "td3": {"critic_warmup": 10},
    "ddpg": {"critic_warmup": 10},
    "ppo": {**ON_POLICY, "rollout": 120, "epochs": 2, "proximal_rate": 0.2},
    "bptt": {"frames": 20_000, "steps": 150, "horizon": 3, "batch_size": 32},  # frames: unset
    "a2c": ON_POLICY,
    "reinforce": ON_POLICY,
}


def toy_of(folder, stage, algorithm, kind, progress=None, **changes):
    pipeline = TASKS[kind][0]
    section = {"algorithm": algorithm, "eval_interval": 0, "learning_rate": 1e-2}
    section |= {"frames": 200} if stage == "finetune" else {}
    if (stage, algorithm) == ("finetune", "rebrac"):
        section |= {"critic_warmup": 10, "average_rate": None, "random_frames": 100}
    if algorithm == "rebrac":  # The weight takes some hundred updates to come down.
        section |= {"actor_interval": 1, "frames" if stage == "finetune" else "steps": 500}
    if (stage, algorithm) == ("finetune", "iql"):  # or it begins by cloning its first few frames
        section |= {"frames": 400, "learning_starts": 100}
    if (algorithm, kind) == ("iql", "mixed"):  # Its critics have more to learn first.
        section |= {"target_rate": 0.1}
    sections = {"pretrain": None, stage: section | BUDGETS.get(algorithm, {}) | changes}
    sections |= {"env": {"subprocesses": False}, "gamma": 0.5}
    if algorithm == "bptt":
        sections["simulator"] = {"members": 2, "judges": 2, "steps": 20 if changes else 290}
        sections["gate"] = {"margins": {"gain": 1, "delay": 1}}
    if algorithm == "clone":  # a clone is only as good as its log
        pipeline = expert_pipeline
    return Toy(folder, progress, pipeline=pipeline, **sections)


@pytest.mark.parametrize(
    ("stage", "algorithm", "kind"), [(*key, kind) for key in KINDS for kind in KINDS[key]]
)
def test_it_learns_and_exports(tmp_path, stage, algorithm, kind):
    toy = toy_of(tmp_path, stage, algorithm, kind)
    trained = getattr(toy, stage)()
    assert toy.score(trained.policy) > TASKS[kind][1]

    layout, rows = toy.dataset.layout, np.array(toy.dataset.table)
    inputs = {"observation": rows[:, layout.observation]}
    if layout.mask:
        inputs["action_mask"] = rows[:, layout.mask]
    (exported,) = onnxruntime.InferenceSession(to_onnx(trained.policy)).run(["action"], inputs)
    actions = rlpipe.load_policy(trained.policy)(*inputs.values())
    if kind == "mixed":
        actions = np.column_stack([*actions["pumps"].values(), actions["valve"]]).astype(np.float32)
    assert exported.dtype == actions.dtype
    np.testing.assert_allclose(exported, actions, atol=1e-3)


@pytest.mark.parametrize(("stage", "algorithm"), KINDS)
def test_it_resumes_exactly(tmp_path, stage, algorithm):
    short = {"steps": 48} if stage == "pretrain" or algorithm == "bptt" else {"frames": 48}
    if "rollout" in BUDGETS.get(algorithm, {}):
        short["rollout"] = 16
    elif "frames" in short:
        short |= {"learning_starts": 8, "random_frames": 8}
    case = stage, algorithm, KINDS[stage, algorithm][-1]
    trained = getattr(toy_of(tmp_path / "unbroken", *case, **short), stage)()
    broken = toy_of(tmp_path / "broken", *case, stop_at(20), **short)
    with pytest.raises(StoppedError):
        getattr(broken, stage)()
    resumed = getattr(broken, stage)()
    assert 20 <= resumed.resumed_from < 48
    assert resumed.artifact.manifest.files == trained.artifact.manifest.files


def expert_pipeline(folder, **sections):
    random = np.random.default_rng(0)
    position, age = random.uniform(-1, 1, 1000), np.arange(1000) % 10
    action = np.column_stack([np.clip(50 - 150 * position, 0, 100), random.uniform(-1, 1, 1000)])
    steps = {"observation": np.column_stack([1000 + 10 * position, age / 10]), "action": action}
    folder.mkdir(exist_ok=True)
    ends = {"terminated": np.zeros(1000, bool), "truncated": age == 9}
    rlpipe.save_log(folder / "log.parquet", steps | ends | {"reward": -abs(position)})
    return tiny_pipeline(folder, data={"path": "log.parquet"}, **sections)


def test_bptt_recovers_from_a_step_that_leaves_no_gradient(tmp_path):
    toy = toy_of(tmp_path, "finetune", "bptt", "continuous", steps=250)
    folder = fit(toy.run, toy.artifact).artifact.path
    trainer = toy.run.kind.trainer(toy.settings.finetune, Inputs(toy.artifact.path, None, folder))

    def saturate():
        if trainer.collected_frames == 20:
            trainer.loss_module.agent.actor.body.layer(-1)[1].data.fill_(1000)

    trainer.register_op("post_tick", saturate)
    trainer.train()
    trainer.save_policy(tmp_path / "policy.safetensors")
    assert toy.score(tmp_path / "policy.safetensors") > TASKS["continuous"][1]
