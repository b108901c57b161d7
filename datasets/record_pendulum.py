"""Record the sample log: a badly tuned swing-up controller with a noisy actuator, on Pendulum-v1.

python datasets/record_pendulum.py rlpipe/sample/pendulum.hdf5
"""

import sys

import gymnasium as gym
import h5py
import numpy as np

EPISODES = 60
COLUMNS = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]


def torque(observation: np.ndarray, gain: float) -> float:
    cosine, sine, speed = observation
    if cosine > 0.85:
        return float(-gain * (6 * np.arctan2(sine, cosine) + speed))
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return float(gain * np.clip(0.1 * missing_energy * speed, -1.5, 1.5))


def main(out: str) -> None:
    random, env, rows = np.random.default_rng(0), gym.make("Pendulum-v1"), []
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=episode)
        gain, truncated = random.uniform(0.1, 0.8), False
        while not truncated:
            action = np.clip(torque(observation, gain) + random.normal(size=1), -2, 2)
            following, reward, terminated, truncated, _ = env.step(action.astype(np.float32))
            rows.append((observation, action, reward, following, terminated, truncated))
            observation = following
    with h5py.File(out, "w") as file:
        for name, column in zip(COLUMNS, zip(*rows, strict=True), strict=True):
            values = np.array(column, bool if name in COLUMNS[-2:] else np.float32)
            file.create_dataset(name, data=values, compression="gzip", shuffle=True)
        print(f"mean return {file['rewards'][:].sum() / EPISODES:.0f}")


if __name__ == "__main__":
    main(sys.argv[1])
