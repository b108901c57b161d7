"""Record datasets/team.parquet: `python datasets/record_team.py`.

In MPE2's simple_spread, three agents should cover three landmarks. This controller sends each agent
to a fixed landmark, and moves at random half of the time.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from mpe2 import simple_spread_v4

EPISODES, AT_RANDOM = 300, 0.5


def towards_landmark(observation: np.ndarray, number: int) -> int:
    x, y = observation[4 + 2 * number : 6 + 2 * number] - 0.3 * observation[:2]
    if max(abs(x), abs(y)) < 0.05:
        return 0
    return 1 + int(x > 0) if abs(x) > abs(y) else 3 + int(y > 0)


def main() -> None:
    env, random, rows = simple_spread_v4.parallel_env(), np.random.default_rng(0), []
    for episode in range(EPISODES):
        seen, step = env.reset(seed=2 * episode)[0], 0
        while env.agents:
            actions = {
                agent: int(random.integers(5))
                if random.random() < AT_RANDOM
                else towards_landmark(seen[agent], number)
                for number, agent in enumerate(env.agents)
            }
            after, rewards, _, truncated, _ = env.step(actions)
            for agent, action in actions.items():
                row = {"episode": episode, "step": step, "agent": agent, "action": action}
                row |= {"reward": round(rewards[agent], 2), "truncated": truncated[agent]}
                rows.append(row | {f"obs_{n}": x for n, x in enumerate(seen[agent].round(1))})
            seen, step = after, step + 1
    pd.DataFrame(rows).to_parquet(Path(__file__).with_name("team.parquet"), compression="zstd")


if __name__ == "__main__":
    main()
