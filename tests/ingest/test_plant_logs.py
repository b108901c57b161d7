import numpy as np
import pytest
from support.logs import PLANT, look, read, said, write_csv

from rlpipe.config.data import DataSettings
from rlpipe.errors import InputError


def export(path, *readings, day="2025-03-01"):
    return write_csv(path, "timestamp,temp,valve", *(f"{day} {line}" for line in readings))


def quarters(first, last):
    return [f"{n // 4:02}:{n % 4 * 15:02},{n},0.5" for n in range(first, last + 1)]


def test_a_gap_splits_the_record(tmp_path):
    path = export(tmp_path / "log.csv", *quarters(0, 3), *quarters(6, 9))
    assert (3, 6) not in read(path, **PLANT).pairs
    assert look(path, **PLANT).episodes == 2
    assert (3, 6) in read(path, **PLANT, max_gap="1h").pairs


def test_exports_that_overlap_are_merged_in_any_order(tmp_path):
    export(tmp_path / "a.csv", *quarters(4, 9))
    export(tmp_path / "b.csv", *quarters(0, 6))
    for grid in (None, "15min"):
        found = read(tmp_path / "*.csv", **PLANT, grid=grid)
        assert found.pairs == [(n, n + 1) for n in range(9)]


def test_files_of_different_systems_are_not_merged(tmp_path):
    export(tmp_path / "a.csv", *quarters(0, 4))
    export(tmp_path / "b.csv", *(line.replace(",0.5", "00,0.25") for line in quarters(0, 4)))
    found = read(tmp_path / "*.csv", **PLANT)
    assert found["observation"].tolist() == [0, 1, 2, 3, 0, 100, 200, 300]
    assert "separate systems" in found.said("overlap")


def test_runs_that_each_count_seconds_from_zero_stay_apart(tmp_path):
    write_csv(tmp_path / "a.csv", "Time (s),temp,valve", "0.01,0,.5", "3.01,1,.5", "6.02,2,.5")
    write_csv(tmp_path / "b.csv", "Time (s),temp,valve", "0.02,7,.5", "3.03,8,.5", "6.01,9,.5")
    assert read(tmp_path / "*.csv", **PLANT).pairs == [(0, 1), (1, 2), (7, 8), (8, 9)]


def test_the_grid_takes_near_readings_and_holds_commands(tmp_path):
    readings = [
        "00:00:02,20,0.25",
        "00:14:58,21,",
        "00:19:00,,0.75",  # The command changes after the second point, so that keeps the old one.
        "00:30:01,22,",
        "00:45:00,23,",
        "02:00:00,24,",
        "02:15:00,25,",
    ]
    found = read(export(tmp_path / "log.csv", *readings), **PLANT, grid="15min", hold="valve")
    assert found.pairs == [(20, 21), (21, 22), (22, 23), (24, 25)]
    assert found["action"].tolist() == [0.25, 0.25, 0.75, 0.75]


def test_a_short_gap_can_be_bridged_on_the_grid(tmp_path):
    path = export(tmp_path / "log.csv", *quarters(0, 1), *quarters(3, 4), *quarters(9, 10))
    found = read(path, **PLANT, grid="15min", max_gap="30min")
    assert found.pairs == [(0, 1), (1, 1), (1, 3), (3, 4), (9, 10)]
    assert "1 grid point" in found.said("grid")


def test_a_log_of_changes_only_fills_the_grid(tmp_path):
    path = export(tmp_path / "log.csv", "00:00,20,0.5", "00:40,21,", "01:00,,0.25", "01:15,22,")
    found = read(path, **PLANT, grid="15min", hold="*")
    assert found["observation"].tolist() == [20, 20, 20, 21, 21]
    assert found["action"].tolist() == [0.5, 0.5, 0.5, 0.5, 0.25]
    with pytest.raises(InputError, match="max_gigabytes"):
        look(path, **PLANT, grid=1e-9, hold="*")


def test_values_are_held_without_a_grid_but_not_into_another_episode(tmp_path):
    lines = ["episode,temp,valve", "0,1,.5", "0,2,", "0,3,", "1,4,", "1,5,.25", "1,6,"]
    found = read(write_csv(tmp_path / "a.csv", *lines), **PLANT, hold="valve", bad_rows="drop_rows")
    assert (found["observation"].tolist(), found["action"].tolist()) == (
        [1, 2, 5],
        [0.5, 0.5, 0.25],
    )


def test_the_window_counts_days_back_from_the_newest_row(tmp_path):
    for day in (1, 5, 6):
        export(tmp_path / f"{day}.csv", *quarters(10 * day, 10 * day + 2), day=f"2020-03-0{day}")
    found = read(tmp_path / "*.csv", **PLANT, window={"days": 2})
    assert found["observation"].tolist() == [50, 51, 60, 61]


@pytest.mark.parametrize(
    "times",
    [
        ["2025-01-31T23:45:00Z", "2025-02-01T01:00:00+01:00", "2025-02-01T00:15:00Z"],
        ["31/01/2025 23:45", "01/02/2025 00:00", "01/02/2025 00:15"],
        ["1/31/25 11:45 PM", "2/1/25 12:00 AM", "2/1/25 12:15 AM"],
        ["01.02.2025 23:45", "02.02.2025 00:00", "02.02.2025 00:15"],
        ["31-Jan-2025 23:45", "1 February 2025 00:00", "2025/02/01 00:15"],
        ["1738367100000", "1738368000000", "1738368900000"],
        ["45688.98958", "45689", "45689.01042"],
        ["9:45:00", "10:00:00", "10:15:00"],
    ],
)
def test_times_however_they_are_written(tmp_path, times):
    lines = [f"{time},{n},0.5" for n, time in enumerate(times)]
    path = write_csv(tmp_path / "log.csv", "timestamp,temp,valve", *reversed(lines))
    assert read(path, **PLANT, grid="15min").pairs == [(0, 1), (1, 2)]


def test_dates_that_read_both_ways_need_a_format(tmp_path):
    lines = ["Date,Time,temp,valve", "01/02/2025,23:45,0,.5", "02/02/2025,00:00,1,.5"]
    path = write_csv(tmp_path / "log.csv", *lines)
    with pytest.raises(InputError, match=r"line 2.*day or the month first.*time_format"):
        look(path, **PLANT)
    assert read(path, **PLANT, time_format="%d/%m/%Y %H:%M", grid="15min").pairs == [(0, 1)]


@pytest.fixture
def runs(tmp_path):
    lines = [f"{e},{10 * e + n * n},{n + 0.5},[{n} 7]" for e in (0, 1) for n in range(4)]
    return write_csv(tmp_path / "log.csv", "episode,temp,Valve (%),extra", *lines)


@pytest.mark.parametrize(
    ("reward", "first_episode"),
    [
        ("-abs(next(temp) - 4) * 2", [-6, 0, -10]),
        ("temp - prev(temp)", [1, 3]),
        ("next(next(temp)) + `Valve (%)`", [4.5, 10.5]),
        ("10 if 0 < temp <= 1 or not temp else -1", [10, 10, -1]),
        ("max(temp, 2, extra[0]) ** 2 + (temp > 0) + (temp > 1)", [4, 5, 18]),
        ("clip(VALVE, 1, 2)", [1, 1.5, 2]),
    ],
)
def test_rewards_are_computed_within_each_episode(runs, reward, first_episode):
    found = read(runs, columns=PLANT["columns"], reward=reward)
    assert found.dataset.episodes["length"].tolist() == [len(first_episode)] * 2
    np.testing.assert_allclose(found["reward"][: len(first_episode)], first_episode)


@pytest.mark.parametrize(
    "reward",
    [
        "__import__('os').getcwd()",
        "temp.__class__()",
        "(lambda: 1)()",
        "[temp for temp in temp]",
        "temp +",
        "abs(temp, 1)",
        "tmep",
        "extra",
        "-" * 1900 + "1",
        "1" + "0" * 400,
    ],
    ids=lambda text: text[:20],
)
def test_only_arithmetic_over_columns_is_accepted(runs, reward):
    with pytest.raises(InputError, match=r"data\.reward|In an expression"):
        look(runs, columns=PLANT["columns"], reward=reward)


@pytest.mark.parametrize("reward", ["1 / temp", "9 ** 9 ** 9 ** 9", "log(temp)"])
def test_a_reward_that_is_not_finite_is_a_bad_row(runs, reward):
    summary = look(runs, columns=PLANT["columns"], reward=reward)
    assert "line 2, column 'data.reward'" in said(summary, "bad-rows")


def test_exogenous_columns_change_neither_the_dataset_nor_its_identity(tmp_path):
    path = export(tmp_path / "log.csv", *quarters(0, 3))
    marked = PLANT | {"columns": PLANT["columns"] | {"exogenous": ["temp", 0]}}
    assert read(path, **marked).pairs == read(path, **PLANT).pairs
    assert DataSettings(path="a", columns={"exogenous": "x"}).for_identity() == {}


@pytest.mark.parametrize(
    ("name", "times", "period"),
    [
        ("timestamp", [f"2025-03-01 00:{minute:02}" for minute in (0, 5, 10, 40, 45)], 300),
        ("Time (s)", [0, 0.5, 1, 1.5], 0.5),
        ("Time [min]", [0, 2, 4, 6], 120),
        ("step", [0, 1, 2, 3], None),
    ],
)
def test_the_summary_gives_the_usual_period(tmp_path, name, times, period):
    lines = [f"{time},{n},0.5" for n, time in enumerate(times)]
    path = write_csv(tmp_path / "log.csv", f"{name},temp,valve", *lines)
    assert look(path, **PLANT).period == period


def test_a_year_of_two_digits_may_lie_in_the_last_century(tmp_path):
    lines = ["01/01/00 00:00,2,.5", "31/12/99 23:00,1,.5", "31/12/99 22:00,0,.5"]
    path = write_csv(tmp_path / "log.csv", "timestamp,temp,valve", *lines)
    assert read(path, **PLANT).pairs == [(0, 1), (1, 2)]


def test_the_only_episode_is_never_held_out(tmp_path):
    found = read(export(tmp_path / "log.csv", *quarters(0, 9)), **PLANT, action_bounds=(0, 100))
    assert not found.dataset.held_out(0.999999).any()
    assert "data.episode_length" in found.said("one-episode")
    assert "only from 0.5 to 0.5, and its bounds are 0 to 100" in found.said("untried-actions")
