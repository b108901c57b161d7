"""The figures in docs/images.md.

pip install minigrid && python benchmarks/images.py learn     # up to 15 core-minutes
python benchmarks/images.py speed --d3rlpy PYTHON             # an environment as for speed.py
python benchmarks/images.py memory                            # it needs 5 GB of disk
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

os.environ.setdefault("OMP_NUM_THREADS", "1")

import h5py
import numpy as np
import torch
from peers import ms_per_call

HERE = Path(__file__).resolve().parent
TASK = "MiniGrid-LavaGapS7-v0"
EPISODES, SKILL = 600, 0.6
BATCH, SIDE, ACTIONS = 64, 32, 4


def pixels_only(task: str = TASK) -> Any:
    """The agent's own view as 56 x 56 pixels, with its mission and without its compass."""
    import gymnasium
    from minigrid.wrappers import RGBImgPartialObsWrapper

    env = RGBImgPartialObsWrapper(gymnasium.make(task, max_steps=60))
    spaces = {"image": env.observation_space["image"], "mission": gymnasium.spaces.Text(100)}
    return gymnasium.wrappers.TransformObservation(
        env, lambda seen: {name: seen[name] for name in spaces}, gymnasium.spaces.Dict(spaces)
    )


def best_action(world: Any) -> int:
    """The first step of a shortest way to the goal, from the whole map."""
    moves = [(1, 0), (0, 1), (-1, 0), (0, -1)]
    queue: list[tuple[int, int, int, Any]] = [(*world.agent_pos, world.agent_dir, None)]
    seen = set()
    for x, y, facing, first in queue:
        cell = world.grid.get(x, y)
        if cell and cell.type == "goal":
            return int(first)
        if cell is None and (x, y, facing) not in seen:
            seen.add((x, y, facing))
            ahead = x + moves[facing][0], y + moves[facing][1], facing
            steps = {2: ahead, 0: (x, y, (facing - 1) % 4), 1: (x, y, (facing + 1) % 4)}
            queue += [(*to, action if first is None else first) for action, to in steps.items()]
    raise AssertionError("there is no way to the goal")


def write_minari_log(folder: Path, seed: int) -> None:
    """Minari stores the images as JPEG."""
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    env, random = pixels_only(), np.random.default_rng(seed)
    folder.mkdir()
    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space)
    for _ in range(EPISODES):
        seen, steps = [env.reset(seed=int(random.integers(2**31)))[0]], []
        while not (steps and any(steps[-1][2:])):
            skilled = random.random() < SKILL
            action = best_action(env.unwrapped) if skilled else int(random.integers(3))
            observation, *outcome, _ = env.step(action)
            seen.append(observation)
            steps.append((action, *outcome))
        names = ("actions", "rewards", "terminations", "truncations")
        fields = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        observations = {name: [each[name] for each in seen] for name in seen[0]}
        storage.update_episodes([EpisodeBuffer(observations=observations, infos={}, **fields)])


def write_pipeline(folder: Path, **sections: Any) -> Path:
    document = {"name": "images", "data": {"path": "log"}} | sections
    (folder / "pipeline.yaml").write_text(json.dumps(document))
    return folder / "pipeline.yaml"


def learn(folder: Path, args: argparse.Namespace) -> None:
    import rlpipe

    write_minari_log(folder / "log", args.seed)
    began, small = time.process_time(), {"batch_size": BATCH, "eval_interval": 0}
    file = write_pipeline(
        folder,
        seed=args.seed,
        env={"factory": "images:pixels_only"},
        pretrain=small | {"steps": 3_000},
        finetune=small | {"frames": 3_000},
        gate={"must_beat_baseline": True},
    )
    result = rlpipe.run(file)
    print(f"The log: {result.ingest.transitions:,} steps, return {result.ingest.mean_return:.3f}")
    for name, score in result.validate.scores.items():
        print(f"{name}: {score.mean:.3f} ({score.low:.3f} to {score.high:.3f})")
    print(result.promote.reason, f"{time.process_time() - began:.0f} CPU-seconds", sep="\n")


def write_noise(path: Path, rows: int, side: int) -> None:
    """No two images are alike."""
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        images = file.create_dataset("observations", (rows, side, side, 3), np.uint8)
        for start in range(0, rows, 1000):
            images[start : start + 1000] = random.integers(
                256, size=(1000, side, side, 3), dtype="u1"
            )
        file["actions"] = random.uniform(-1, 1, (rows, ACTIONS))
        file["rewards"] = random.standard_normal(rows)
        file["timeouts"] = np.arange(rows) % 100 == 99


def memory(folder: Path, args: argparse.Namespace) -> None:
    from ingest import measure

    write_noise(folder / "log", 100_000, 84)
    write_pipeline(folder, history=3, pretrain={"steps": 100})
    for command in ("ingest", "pretrain"):
        print(f"{command:9}{measure(command, folder)[1]}", flush=True)


def d3rlpy_update(algorithm: str, encoder: Path) -> Any:
    """Its actor, value function and two critics each get rlpipe's encoder and hidden layers."""
    import dataclasses

    import d3rlpy

    class Network(d3rlpy.models.torch.Encoder):  # type: ignore[misc]
        def __init__(self, actions: int = 0) -> None:
            super().__init__()
            self.encoder, nn = torch.jit.load(encoder), torch.nn
            self.layers = nn.Sequential(
                nn.Linear(64 + actions, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
            )

        def forward(self, images: torch.Tensor, *action: torch.Tensor) -> Any:
            return self.layers(torch.cat([self.encoder(images), *action], 1))

        __call__ = torch.nn.Module.__call__

    @dataclasses.dataclass
    class Factory(d3rlpy.models.EncoderFactory):  # type: ignore[misc]
        def create(self, shape: Any) -> Network:
            return Network()

        def create_with_action(
            self, shape: Any, size: int, discrete_action: bool = False
        ) -> Network:
            return Network(size)

    with h5py.File(encoder.with_name("log")) as file:
        log = {name: file[name][:] for name in file}
    log["observations"] = np.ascontiguousarray(log["observations"].transpose(0, 3, 1, 2))
    log["actions"] = log["actions"].astype(np.float32)
    dataset = d3rlpy.dataset.MDPDataset(**log, terminals=np.zeros(len(log["rewards"])))
    roles = ["actor", "critic", *(["value"] if algorithm == "iql" else [])]
    learner = getattr(d3rlpy.algos, f"{algorithm.upper()}Config")(
        batch_size=BATCH,
        observation_scaler=d3rlpy.preprocessing.PixelObservationScaler(),
        **{f"{role}_encoder_factory": Factory() for role in roles},
    ).create()
    learner.build_with_dataset(dataset)
    return lambda: learner.update(dataset.sample_transition_batch(BATCH))


def speed(folder: Path, args: argparse.Namespace) -> None:
    import rlpipe
    from rlpipe.policy.bodies import Encoder

    write_noise(folder / "log", 10_000, SIDE)
    traced = torch.jit.trace(Encoder(SIDE, SIDE, 3), torch.zeros(2, 3, SIDE, SIDE))
    traced.save(encoder := folder / "encoder.pt")
    for algorithm in ("iql", "cql"):
        pretrain = {"algorithm": algorithm, "batch_size": BATCH}
        trainer = rlpipe.make_trainer(write_pipeline(folder, pretrain=pretrain))

        def update(trainer: Any) -> None:
            trainer.collected_frames += 1
            trainer.optim_steps(None)

        with trainer.context:
            ours = ms_per_call(partial(update, trainer), 6)
        code = (
            "import images, pathlib, sys; update = images.d3rlpy_update(sys.argv[1], "
            "pathlib.Path(sys.argv[2])); print(images.ms_per_call(update, 6))"
        )
        said = subprocess.check_output([args.d3rlpy, "-c", code, algorithm, encoder], cwd=HERE)
        theirs = float(said.split()[-1])
        print(
            f"{algorithm}: {ours:.1f} ms, d3rlpy {theirs:.1f} ms, {theirs / ours:.1f} times as fast"
        )


def main() -> None:
    parts = {"learn": learn, "speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--d3rlpy", required="speed" in sys.argv)
    args = parser.parse_args()
    (HERE / "work").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=HERE / "work") as folder:
        parts[args.part](Path(folder), args)


if __name__ == "__main__":
    main()
