"""Fine-tuning from a policy of the user's own, on Pendulum: python benchmarks/own_policy.py

A briefly trained Stable-Baselines3 model and a hand-written function are each recorded, fine-tuned
with that log and without, and judged against themselves. Every point of the curve is set beside the
policy's own returns from the same seeds. A case takes about two CPU-minutes.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

import gymnasium as gym
import yaml

import rlpipe
from rlpipe.config.load import load_pipeline
from rlpipe.plugins import import_named
from rlpipe.seeds import training_reset_seed

SOURCES = {
    "sb3": """
from pathlib import Path
from stable_baselines3 import SAC

model = SAC.load(Path(__file__).with_name("sac.zip"), device="cpu")

def act(observation):
    return model.predict(observation, deterministic=True)[0]
""",
    "function": """
import math

def act(observation):
    cos, sin, speed = observation
    if cos > 0.9:
        return [-10 * math.atan2(sin, cos) - 2 * speed]
    lacking = 15 * (1 - cos) - speed**2 / 2
    return [max(-1, min(1, 0.3 * lacking * speed))]
""",
}
CURVE_EPISODES = 10


def own_returns(file: Path, seed: int) -> list[float]:
    act = import_named("my_policy:act", "finetune.from", load_pipeline(file))
    env, returns = gym.make("Pendulum-v1"), []
    for episode in range(CURVE_EPISODES):
        observation, _ = env.reset(seed=training_reset_seed(seed, "curve", episode))
        total, done = 0.0, False
        while not done:
            observation, reward, _, done, _ = env.step(act(observation))
            total += float(reward)
        returns.append(total)
    return returns


def measure(folder: Path, name: str, with_log: bool, args: argparse.Namespace) -> dict[str, object]:
    (folder / "my_policy.py").write_text(SOURCES[name])
    if name == "sb3" and not (folder / "sac.zip").exists():
        from stable_baselines3 import SAC

        model = SAC("MlpPolicy", "Pendulum-v1", 1e-3, seed=args.seed, device="cpu")
        model.learn(args.sb3_steps).save(folder / "sac.zip")
    settings = {
        "name": f"{name}-{with_log}",
        "seed": args.seed,
        "env": "Pendulum-v1",
        "network": {"hidden": [64, 64]},
        "finetune": {"from": "my_policy:act", "frames": args.frames},
        "export": {"onnx": True},
    }
    (file := folder / "pipeline.yaml").write_text(yaml.safe_dump(settings))
    if with_log:
        record = ["record", str(file), "--policy=my_policy:act", "--noise=0.2", "--episodes=50"]
        subprocess.run(
            [sys.executable, "-m", "rlpipe", *record, f"--out={folder}/log.npz"], check=True
        )
        file.write_text(yaml.safe_dump(settings | {"data": {"path": "log.npz"}}))
    result, own = rlpipe.run(file), own_returns(file, args.seed)
    assert result.finetune
    assert result.validate
    assert result.promote
    return {
        "policy": name,
        "log": with_log,
        "own": round(fmean(own), 1),
        "own_error": round(stdev(own) / math.sqrt(len(own)), 1),
        "curve": [round(value, 1) for _, value in result.finetune.curve],
        "validated": {each: round(score.mean, 1) for each, score in result.validate.scores.items()},
        "outcome": f"{result.promote.candidate} {result.promote.outcome}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int, default=8_000)
    parser.add_argument("--sb3-steps", type=int, default=2_500)
    args = parser.parse_args()
    for name in args.policies:
        with tempfile.TemporaryDirectory(prefix="own-policy-") as folder:
            for with_log in (False, True):
                print(json.dumps(measure(Path(folder), name, with_log, args)), flush=True)


if __name__ == "__main__":
    main()
