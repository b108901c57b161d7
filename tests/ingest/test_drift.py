import numpy as np
import pytest
from scipy.stats import ks_2samp

from rlpipe.data.dataset import Dataset, write_dataset
from rlpipe.data.drift import measure_drift
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces

ACTION = Action.box((-9,), (9,))


def episodes(seed, count, shift=0.0):
    """Each episode keeps near a level of its own, so its rows are far from independent."""
    random = np.random.default_rng(seed)
    table = random.normal(size=(count, 1, 8)) + 0.1 * random.normal(size=(count, 20, 8))
    table[..., 1] += shift
    table[..., 6:] = 0
    table[:, -1, 7] = 1
    return table.reshape(-1, 8).astype(np.float32)


def stored(folder, *tables, names=("flow", "temp")):
    spaces = Spaces(observation=ObservationSpec.vector(2, names), action=ACTION)
    write_dataset(folder, spaces, np.concatenate(tables))
    return Dataset(folder)


def test_only_new_episodes_are_compared_and_the_column_is_named(tmp_path):
    old, new = episodes(0, 200), episodes(1, 30, shift=2)
    drift = measure_drift(stored(tmp_path / "new", old, new), stored(tmp_path / "old", old))
    assert (drift.level, drift.new_episodes, drift.columns[0].name) == ("large", 30, "temp")
    exact = ks_2samp(old[:, 1], new[:, 1]).statistic
    assert drift.columns[0].distance == pytest.approx(exact, abs=0.01)
    assert drift.columns[0].shift == pytest.approx(2, abs=0.5)


def test_a_few_episodes_from_the_same_source_are_seldom_called_drift(tmp_path):
    reference = stored(tmp_path / "old", episodes(0, 60))
    news = [stored(tmp_path / str(seed), episodes(seed, 5)) for seed in range(1, 41)]
    assert sum(measure_drift(new, reference).level != "none" for new in news) <= 5


def test_nothing_new_and_other_spaces(tmp_path):
    reference = stored(tmp_path / "old", episodes(0, 5))
    assert measure_drift(reference, reference).new_episodes == 0
    assert (
        measure_drift(stored(tmp_path / "b", episodes(0, 5), names=("a", "b")), reference) is None
    )
