"""The intervals of a trial. benchmarks/trials.py has whole trials on plants."""

import numpy as np
import pytest

from rlpipe.validation.gate.sequential import FEWEST_PAIRS, PairedEffect


def pairs(random, count, gain):
    """Costs that follow a skewed, drifting load. The candidate's are lower by the share `gain`."""
    load = random.exponential(size=(count, 2)) * np.linspace(1, 3, count)[:, None]
    rewards = -(1 + load) * random.lognormal(0, 0.2, load.shape) * [1, 1 - gain]
    return np.diff(load), np.diff(rewards)[:, 0], rewards[:, 0]


@pytest.mark.parametrize("gain", [0, 0.3])
def test_an_interval_holds_at_every_look(gain):
    random, missed, wins = np.random.default_rng(0), 0, 0
    for _ in range(150):
        load, differences, baseline = pairs(random, 40, gain)
        shares = [
            PairedEffect(load[:n]).share(differences[:n], baseline[:n])
            for n in range(FEWEST_PAIRS, 41, 2)
        ]
        shares = [each for each in shares if each]
        missed += any(not each.low <= gain <= each.high for each in shares)
        wins += any(each.low > 0 for each in shares)
    assert missed <= 0.07 * 150
    assert wins >= 140 if gain else wins <= 0.05 * 150


def test_a_load_narrows_the_interval_and_a_constant_or_a_copy_changes_nothing():
    load, differences, _ = pairs(np.random.default_rng(1), 30, 0.1)
    plain, adjusted, padded = (
        PairedEffect(each).interval(differences)
        for each in (0 * load, load, np.c_[0 * load, load, 2 * load])
    )
    assert adjusted.high - adjusted.low < (plain.high - plain.low) / 2
    assert dict(padded) == pytest.approx(dict(adjusted))
