"""Tables with one reading on each row."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from support.logs import PLANT, look, read, said, successive, write_csv

from rlpipe.errors import InputError

HEADER = "Tag,Time,Value,Quality"
START = datetime(2024, 6, 1)
ON_GRID = PLANT | {"grid": "1min"}


def reading(tag, minute, value, quality="Good"):
    return f"{tag},{START + timedelta(minutes=minute)},{value},{quality}"


def historian(minutes=range(20)):
    """The temperature comes a little off each minute, and the valve only when it moves."""
    temps = [reading("temp", n + (n % 3 - 1) / 20, n) for n in minutes]
    return [
        *temps,
        reading("valve", -1, 0.25),
        reading("valve", 9.5, 0.75),
        reading("note", 3, "x"),
    ]


@pytest.mark.parametrize("settings", [{}, {"grid": 60}, {"grid": 60, "hold": "valve"}])
@pytest.mark.parametrize("shuffled", [False, True])
def test_each_tag_is_sampled_at_its_own_times(tmp_path, settings, shuffled):
    lines = historian()
    if shuffled:
        random.Random(0).shuffle(lines)
    found = read(write_csv(tmp_path / "log.csv", HEADER, *lines), **PLANT, **settings)
    assert (found.pairs, found.summary.period) == (successive(range(20)), 60)
    assert found["action"].tolist() == [0.25] * 10 + [0.75] * 9
    assert found.summary.dropped["a reading of a tag that is not used"] == 1
    assert (found.summary.rows, found.summary.sources[0].unused) == (23, ["note", "Quality"])


def test_tags_and_days_may_lie_in_different_files_and_formats(tmp_path):
    lines = historian()
    write_csv(tmp_path / "a.csv", HEADER, *lines[:8])
    write_csv(tmp_path / "b.csv", HEADER, *lines[5:20])
    rest = pd.read_csv(write_csv(tmp_path / "c.log", HEADER, *lines[20:22]), parse_dates=["Time"])
    rest.to_parquet(tmp_path / "c.log")
    assert read(tmp_path / "*.*", **ON_GRID).pairs == successive(range(20))


def test_columns_of_other_names_are_named_and_tags_are_matched_by_globs(tmp_path):
    lines = [f"{n};{tag};{n},5" for n in range(4) for tag in ("TI 2", "TI 1", "FV")]
    path = write_csv(tmp_path / "log.csv", "Sekunde;Messstelle;Messwert", *lines)
    columns = {"observation": "TI*", "action": "fv"}
    with pytest.raises(InputError, match=r"one reading of one tag.*data\.columns\.tag"):
        look(path, columns=columns)
    columns |= {"tag": "Messstelle", "value": "Messwert", "time": "Sekunde"}
    found = read(path, columns=columns, reward="next(`TI 1`)")
    assert found.dataset.spaces.observation.names == ("TI 1", "TI 2")
    assert found["reward"].tolist() == [1.5, 2.5, 3.5]


def test_without_roles_the_error_gives_the_shape_and_the_tags(tmp_path):
    with pytest.raises(InputError, match=r"one reading on each row.*'note', 'temp', 'valve'"):
        look(write_csv(tmp_path / "log.csv", HEADER, *historian()))


@pytest.mark.parametrize("settings", [{}, {"hold": "valve", "max_gap": "3min"}])
def test_an_outage_is_not_bridged(tmp_path, settings):
    path = write_csv(tmp_path / "log.csv", HEADER, *historian([*range(12), *range(500, 505)]))
    assert read(path, **ON_GRID, **settings).pairs == successive(range(12), range(500, 505))


def test_an_outage_is_not_bridged_where_every_tag_is_logged_on_change(tmp_path):
    minutes = [*range(0, 30, 3), *range(900, 930, 3)]
    lines = [reading(tag, n, n + 0.5) for n in minutes for tag in ("temp", "valve")]
    found = read(write_csv(tmp_path / "log.csv", HEADER, *lines), **ON_GRID)
    assert (len(found.pairs), max(after - before for before, after in found.pairs)) == (54, 3)


def test_keep_judges_readings_by_their_quality_and_rows_by_their_tags(tmp_path):
    lines = historian()
    lines[4] = reading("temp", 4, "Bad Input", "Bad")
    lines += [reading("pump", *each) for each in [(0, "RUNNING"), (9.9, "Off"), (12.1, "Running")]]
    lines += [reading("valve", 16.5, 0, "Bad"), reading("valve", 17.5, 0.5)]
    path = write_csv(tmp_path / "log.csv", HEADER, *lines)
    assert (3, 5) not in read(path, **ON_GRID).pairs
    summary = look(path, **ON_GRID | {"columns": PLANT["columns"] | {"quality": []}})
    assert "line 6" in said(summary, "bad-rows")
    assert 'data.missing_values: ["Bad Input"]' in said(summary, "bad-rows")
    found = read(path, **ON_GRID, keep="quality == 'good' and pump == 'RUNNING'")
    assert found.pairs == read(path, **ON_GRID, keep="pump == 'RUNNING'").pairs
    assert found.pairs == successive(range(4), range(5, 10), range(13, 18), (18, 19))


def test_stand_ins_are_reported_by_tag_and_line(tmp_path):
    lines = historian()
    lines[7] = reading("temp", 7, -9999)
    path = write_csv(tmp_path / "log.csv", HEADER, *lines)
    assert "line 9, column 'temp': -9999" in said(look(path, **ON_GRID), "stand-in")
    found = read(path, **ON_GRID, max_gap="5min")
    assert found.pairs == successive(range(7), range(8, 20))


def test_units_are_episodes_or_are_refused(tmp_path):
    lines = [
        f"{reading(tag, n, 100 * unit + n + 0.5)},{unit}"
        for n in range(20)
        for unit in (0, 1)
        for tag in ("temp", "valve")
    ]
    path = write_csv(tmp_path / "log.csv", HEADER + ",unit", *lines)
    with pytest.raises(InputError, match=r"several systems.*data\.columns\.episode"):
        look(path, **PLANT)
    both = read(path, **PLANT | {"columns": PLANT["columns"] | {"episode": "unit"}})
    assert both.pairs == successive(np.arange(20) + 0.5, np.arange(20) + 100.5)
    assert read(path, **PLANT, keep="unit == 1").pairs == both.pairs[19:]


@pytest.mark.parametrize("timezone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("by_tag", [False, True])
def test_clocks_may_go_back(tmp_path, timezone, by_tag):
    start = datetime(2024, 10, 26, 22, tzinfo=UTC)
    times = [
        (start + timedelta(minutes=10 * n)).astimezone(ZoneInfo("Europe/Berlin")) for n in range(36)
    ]
    lines = [
        f"{tag},{time:%d.%m.%Y %H:%M},{n}.0"
        for n, time in enumerate(times)
        for tag in ("temp", "valve")
    ]
    lines.sort(key=lambda line: line[0] if by_tag else "")
    found = read(
        write_csv(tmp_path / "log.csv", "tag,time,value", *lines), **PLANT, timezone=timezone
    )
    assert found.pairs == successive(range(36))


@pytest.mark.parametrize("seed", range(8))
def test_it_gives_the_dataset_of_the_same_readings_in_a_wide_table(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("rlpipe.data.dataset.BLOCK_BYTES", 2000)
    chance = np.random.default_rng(seed)
    times = {
        "temp": np.arange(200) * 10 + chance.uniform(-2, 2, 200),
        "flow": np.cumsum(chance.uniform(1, 14, 260)),
        "valve": np.cumsum(chance.exponential(50, 40)) - 50,
    }
    long = pd.concat(
        pd.DataFrame({"tag": tag, "time": own.round(3), "value": chance.random(len(own))})
        for tag, own in times.items()
    )
    long.to_csv(tmp_path / "long.csv", index=False)
    long.pivot(index="time", columns="tag", values="value").to_csv(tmp_path / "wide.csv")
    settings = {
        "columns": {"observation": ["temp", "flow"], "action": "valve"},
        "reward": "next(temp) - flow",
        "grid": 10,
        "hold": "valve",
        "max_gap": 20 if seed % 2 else None,
        "bad_rows": "drop_rows",
    }
    tables = [read(tmp_path / name, **settings).dataset.table for name in ("long.csv", "wide.csv")]
    assert len(tables[0]) > 100
    np.testing.assert_array_equal(*tables)
