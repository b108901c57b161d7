"""The table in docs/algorithms.md: `python benchmarks/algorithms.py [--logs DIR] [ROW ...]`.

A fine-tuner starts from nothing, with no log. Whenever 10 episodes reach its bar, 100 fresh ones
are played, and the run ends once those reach it too. A pipeline runs its whole budget, and is
scored by its own validation.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import yaml

import rlpipe
from rlpipe.config.env import EnvSettings
from rlpipe.envs.rollout import run_episodes
from rlpipe.policy.network_controller import NetworkController

WORK = Path(__file__).parent / "work" / "algorithms"
BARS = {"Pendulum-v1": -200, "CartPole-v1": 475}
OFF = {
    "learning_rate": 1e-3,
    "batch_size": 128,
    "envs": 4,
    "random_frames": 1000,
    "learning_starts": 1000,
    "eval_interval": 1000,
}
CHOICES = {**OFF, "frames": 50_000, "updates_per_frame": 0.5, "target_rate": 0.02}
SAC = {"algorithm": "sac", "critic_warmup": 0, "average_rate": 0.02}
ON = {"learning_rate": 3e-3, "envs": 8, "eval_interval": 8192, "frames": 500_000}
PPO = {**ON, "algorithm": "ppo", "frames": 100_000, "eval_interval": 4096}
# name: the environment, gamma, the `finetune` section
FINETUNERS = {
    "ppo-cartpole": ("CartPole-v1", 0.98, PPO),
    "a2c-cartpole": ("CartPole-v1", 0.98, {**ON, "algorithm": "a2c"}),
    "reinforce-cartpole": ("CartPole-v1", 0.98, {**ON, "algorithm": "reinforce"}),
    "td3-pendulum": ("Pendulum-v1", 0.98, {**OFF, "algorithm": "td3", "critic_warmup": 0}),
    "ddpg-pendulum": ("Pendulum-v1", 0.98, {**OFF, "algorithm": "ddpg", "critic_warmup": 0}),
    "dqn-cartpole": ("CartPole-v1", 0.99, {**CHOICES, "algorithm": "dqn"}),
    "sac-pendulum": ("Pendulum-v1", 0.98, {**OFF, **SAC}),
    "sac-cartpole": ("CartPole-v1", 0.99, {**CHOICES, **SAC}),
    "ppo-pendulum": ("Pendulum-v1", 0.9, {**PPO, "batch_size": 64, "learning_rate": 1e-3}),
    "ppo-ewma-cartpole": ("CartPole-v1", 0.98, {**PPO, "proximal_rate": 0.1}),
    "iql-cartpole": ("CartPole-v1", 0.99, {**CHOICES, "algorithm": "iql"}),
    "cql-cartpole": ("CartPole-v1", 0.99, {**CHOICES, "algorithm": "cql"}),
}
# name: the environment, the log, pretraining's updates, fine-tuning's frames
PIPELINES = {
    "pipeline-cartpole": ("CartPole-v1", "d3rlpy/cartpole_random_v1.1.0.h5", 10_000, 20_000),
    "pipeline-acrobot": ("Acrobot-v1", "coach/acrobot_dataset.csv", 10_000, 30_000),
}


def pipeline_file(name: str, seed: int, **sections: object) -> Path:
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    document = {"name": name, "seed": seed, "network": {"hidden": [64, 64]}, **sections}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"


def finetuner(name: str, seed: int) -> str:
    task, gamma, section = FINETUNERS[name]
    env = {"id": task, "subprocesses": False}
    file = pipeline_file(name, seed, env=env, gamma=gamma, pretrain=None, finetune=section)
    trainer = rlpipe.make_trainer(file, "finetune")
    curve, checks = trainer.module("curve").points, []

    def score() -> float:
        trainer.save_policy(file.with_name("policy.safetensors"))
        seeds = range(200 * len(checks) + 1, 200 * len(checks) + 201, 2)
        policy = rlpipe.load_policy(file.parent)
        played = run_episodes(NetworkController(policy), policy.spaces, EnvSettings(id=task), seeds)
        return float(np.mean([episode.total for episode in played]))

    def check() -> None:
        if curve[-1][0] == trainer.collected_frames and (
            curve[-1][1] >= BARS[task] or trainer.finished
        ):
            checks.append(score())
            if checks[-1] >= BARS[task]:
                trainer.stop_early("It reached the bar.")

    trainer.register_op("post_steps", check)
    trainer.train()
    points = [round(point) for _, point in curve]
    return f"{checks[-1]:.1f} at frame {trainer.collected_frames:,}; curve {points}"


def pipeline(name: str, seed: int, logs: Path) -> str:
    task, log, steps, frames = PIPELINES[name]
    sections = {"pretrain": {"steps": steps}, "finetune": {"frames": frames}}
    # The Acrobot log has no flag for a true end.
    data = {"path": str(logs.absolute() / log), "ends": "short" if "acrobot" in log else "auto"}
    result = rlpipe.run(pipeline_file(name, seed, env=task, data=data, **sections))
    scores = ", ".join(f"{key} {each.mean:.1f}" for key, each in result.validate.scores.items())
    curves = [[round(p) for _, p in stage.curve] for stage in (result.pretrain, result.finetune)]
    return f"log {result.ingest.mean_return:.1f}, {scores}; curves {curves}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*FINETUNERS, *PIPELINES])
    parser.add_argument("--logs", type=Path, default=Path("../shared/data"))
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for name in given.rows:
        began = time.process_time()
        if name in PIPELINES:
            outcome = pipeline(name, given.seed, given.logs)
        else:
            outcome = finetuner(name, given.seed)
        print(f"{name}: {outcome}; {time.process_time() - began:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
