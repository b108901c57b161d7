"""How often the guard's last test errs, by simulation, for several kinds of returns.

    python benchmarks/guard.py      # a minute

The test sees only episodes that had no part in choosing the policy, so the search need not be
simulated. Each cell is the share of runs in which the new policy is published. With `can_fail`
its two episodes from the search count too, which are drawn until they would have made it anchor.
"""

import numpy as np

from rlpipe.algorithms.guard.evidence import less_margin, outweighs_failures, passes

RUNS = 4_000
CHANGES = (-0.5, -0.2, -0.05, 0.0, 0.2)
EPISODES = ((3, 5), (15, 15))
"""Of the start and of the result: 20,000 frames in episodes of 1,000 steps, and of 200."""


def returns(
    kind: str, mean: float, shape: tuple[int, int], random: np.random.Generator
) -> np.ndarray:
    if kind.startswith("normal"):
        return random.normal(mean, 0.02 if " 2%" in kind else 0.2, shape)
    if kind.startswith("fails"):  # A failure keeps 30% of a whole episode's return.
        whole = max(mean, 1.0) / (1 - 0.7 * 0.2)
        fell = random.random(shape) < (1 - mean / whole) / 0.7
        return whole * np.where(fell, 0.3, 1) + random.normal(0, 0.02, shape)
    return (random.random(shape) < 0.3 * mean) / 0.3 + random.normal(0, 0.02, shape)


def proof(kind: str, mean: float, start: np.ndarray, random: np.random.Generator) -> list[float]:
    pairs = returns(kind, mean, (1_000, 2), random)
    pairs += random.normal(0, 0.5 * ("first state" in kind), pairs.shape)
    enough = np.minimum(pairs[:, 0], pairs.mean(1)) >= less_margin(start.mean())
    return pairs[enough][0].tolist() if enough.any() else []


def main() -> None:
    random = np.random.default_rng(0)
    kinds = (
        "normal, deviation 2% of the mean",
        "normal, deviation 20% of the mean",
        "normal, deviation 2% of the mean, and 50% from the first state",
        "fails in a fifth of episodes, or more if worse",
        "fails likewise, with `can_fail`",
        "normal, 2% and 50% from the first state, with `can_fail`",
        "succeeds in 30% of episodes, and else earns nothing",
    )
    changes = [f"{change:+.0%}" if change else "equal" for change in CHANGES]
    print(f"| the start's returns | episodes | {' | '.join(changes)} |")
    print("|---|--:|" + "--:|" * len(CHANGES))
    for kind in kinds:
        for before, after in EPISODES:
            cells = []
            for change in CHANGES:
                new = returns(kind, 1 + change, (RUNS, after), random)
                old = returns(kind, 1, (RUNS, before), random)
                if "first state" in kind:
                    luck = random.normal(0, 0.5, new.shape)
                    new, old = new + luck, old + luck[:, :before]
                seen = (new[:, :before] - old).tolist(), new[:, before:].tolist(), old.tolist()
                published = np.array(list(map(passes, *seen)))
                if "can_fail" in kind:
                    proofs = [proof(kind, 1 + change, start, random) for start in old]
                    published |= list(map(outweighs_failures, *seen, proofs))
                cells.append(f"{published.mean():.0%}")
            print(f"| {kind} | {before} and {after} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
