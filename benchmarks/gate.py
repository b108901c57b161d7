"""How often the real rounds and gate promote, on synthetic returns whose means are known.

python benchmarks/gate.py [--trials 2000] [--against baseline]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rlpipe.config.validation import GateSettings
from rlpipe.progress import Progress
from rlpipe.validation.evidence import LogBaseline, Sample
from rlpipe.validation.gate.verdict import judge
from rlpipe.validation.rounds import Contender, Evaluator, Purpose, run_rounds

Returns = Callable[[np.random.Generator, int], NDArray[np.float64]]
BOUNDS = (0.0, 4200.0)
EPISODES = (20, 50, 100)
CANDIDATES = {"pretrained": Path("pretrained"), "finetuned": Path("finetuned")}
CHAMPION = Path("champion")
LOGGED_EPISODES = 100


def mixture(usual: float, other: float = 0, share: float = 0, scale: float = 1) -> Returns:
    """Around `usual`, but around `other` in a share of episodes, with a spread of 100."""

    def draw(random: np.random.Generator, count: int) -> NDArray[np.float64]:
        centres = np.where(random.random(count) < share, other, usual)
        return scale * (centres + np.clip(random.normal(0, 100, count), -300, 300))

    return draw


TWO_HUMPS = mixture(1000, 3000, 0.2)
FAILS = mixture(3000, 300, 0.05)
# Each case is (candidates, champion). In the first four their true means are equal.
CASES: dict[str, tuple[Returns, Returns]] = {
    "both two-humped": (TWO_HUMPS, TWO_HUMPS),
    "both fail in 5% of episodes": (FAILS, FAILS),
    "steady candidate, two-humped champion": (mixture(1400), TWO_HUMPS),
    "candidate fails in 2%, steady champion": (mixture(3000, 300, 0.02), mixture(2946)),
    "25% better, both two-humped": (mixture(1000, 3000, 0.2, scale=1.25), TWO_HUMPS),
    "25% better, both steady": (mixture(2500), mixture(2000)),
    "5% better, both steady": (mixture(2100), mixture(2000)),
}
# Each case is (candidates, log), and there is no champion.
FIRST_CASES: dict[str, tuple[Returns, Returns]] = {
    "10% worse than a steady log": (mixture(1800), mixture(2000)),
    "equal, both steady": (mixture(2000), mixture(2000)),
    "equal, both two-humped": (TWO_HUMPS, TWO_HUMPS),
    "equal, both fail in 5% of episodes": (FAILS, FAILS),
    "equal: steady candidate, two-humped log": (mixture(1400), TWO_HUMPS),
    "equal: candidate fails in 2%, steady log": (mixture(3000, 300, 0.02), mixture(2946)),
    "5% better than a steady log": (mixture(2100), mixture(2000)),
}


@dataclass
class Synthetic(Evaluator):
    """Episodes are independent between policies, which is the least that pairing can give."""

    case: tuple[Returns, Returns]
    episodes: int
    random: np.random.Generator

    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        return Sample(values=self.case[policy == CHAMPION](self.random, self.episodes).tolist())


def promotions(case: str, episodes: int, trials: int) -> tuple[float, float]:
    """The percentage of trials that promote, without and with `gate.return_bounds`."""
    evaluator = Synthetic(CASES[case], episodes, np.random.default_rng(episodes))
    gates = (GateSettings(), GateSettings(return_bounds=BOUNDS))
    evidence = (run_rounds(evaluator, CANDIDATES, {"champion": CHAMPION}) for _ in range(trials))
    plain, cautious = np.mean(
        [[judge(each, gate).passed for gate in gates] for each in evidence], 0
    )
    return 100 * plain, 100 * cautious


def first_promotions(case: str, episodes: int, trials: int) -> tuple[float, float]:
    """The same for a first candidate, by default and with `gate.must_beat_baseline: false`."""
    random, log = np.random.default_rng(episodes), FIRST_CASES[case][1]
    evaluator = Synthetic(FIRST_CASES[case], episodes, random)

    def promoted(must_beat: bool | None) -> bool:
        evidence = run_rounds(evaluator, CANDIDATES, {}, confirm=must_beat is None)
        evidence.log = LogBaseline(returns=log(random, LOGGED_EPISODES).tolist())
        return judge(evidence, GateSettings(must_beat_baseline=must_beat)).passed

    plain, lenient = np.mean([[promoted(None), promoted(False)] for _ in range(trials)], 0)
    return 100 * plain, 100 * lenient


def main() -> None:
    tables = {
        "baseline": ("must_beat_baseline: false", FIRST_CASES, first_promotions),
        "champion": ("return_bounds", CASES, promotions),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--against", choices=tables, help="Default: both.")
    arguments = parser.parse_args()
    print(f"Promotions in percent, with {' / '.join(map(str, EPISODES))} episodes")
    for rival in [arguments.against] if arguments.against else tables:
        setting, cases, rates = tables[rival]
        print(f"\n| against the {rival} | default | with `{setting}` |\n|---|---|---|")
        for case in cases:
            rows = (rates(case, episodes, arguments.trials) for episodes in EPISODES)
            columns = zip(*rows, strict=True)
            cells = (" / ".join(f"{rate:.1f}" for rate in column) for column in columns)
            print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
