"""`data.keep`, readings that are lost, and misleading names."""

import numpy as np
import pandas as pd
import pytest
import yaml
from support.logs import (
    PLANT,
    lines_counted,
    look,
    quarter_hours,
    read,
    successive,
    write_csv,
)

from rlpipe.errors import InputError


def plant(folder, rows=12, **columns):
    """More columns, each with its usual cell and then its others by row."""
    lines = [
        ",".join([line, *(others.get(n, usual) for usual, others in columns.values())])
        for n, line in enumerate(quarter_hours(range(rows)))
    ]
    return write_csv(folder / "log.csv", ",".join(["timestamp,temp,valve", *columns]), *lines)


def pasted(finding):
    ((key, value),) = yaml.safe_load(finding.splitlines()[-1]).items()
    return {key.removeprefix("data."): value}


@pytest.mark.parametrize(
    "keep",
    [
        "mode == 'AUTO'",
        "'auto' == MODE and temp >= 0",
        "mode != 'Manual' and mode != ''",
        "mode in ('auto', 'cascade')",
        "`mode` not in ['manual', '']",
        "not 4 <= temp <= 5",
    ],
)
@pytest.mark.parametrize("more", [{}, {"max_gap": "2h"}, {"max_gap": "2h", "grid": "15min"}])
def test_rows_that_are_not_kept_are_counted_and_cut_the_episode(tmp_path, keep, more):
    path = plant(tmp_path, mode=(" Auto ", {4: "MANUAL", 5: ""}))
    found = read(path, **PLANT, keep=keep, **more)
    assert found.pairs == successive(range(4), range(6, 12))
    assert found.summary.dropped["not chosen by data.keep"] == 2
    assert lines_counted(found.summary) == 13


def test_a_mode_that_is_logged_on_change_can_be_held(tmp_path):
    path = plant(tmp_path, mode=("", {0: "AUTO", 4: "MANUAL", 8: "AUTO"}))
    found = read(path, **PLANT, keep="mode == 'AUTO'", hold="mode")
    assert found.pairs == successive(range(4), range(8, 12))


def test_one_unit_can_be_chosen_among_rows_of_the_same_times(tmp_path):
    pairs = [(f"{line},A", f"{line[:19]},oops,,B") for line in quarter_hours(range(6))]
    lines = [line for pair in pairs for line in pair]
    path = write_csv(tmp_path / "log.csv", "timestamp,temp,valve,unit", *lines)
    assert read(path, **PLANT, keep="unit == 'A'").pairs == successive(range(6))
    with pytest.raises(InputError, match=r"No transition is left.*data\.keep"):
        look(path, **PLANT, keep="unit == 'A' and temp > 9")
    with pytest.raises(InputError, match=r"in data\.keep, no column matches 'A'.*quotation"):
        look(path, **PLANT, keep="unit == A")


@pytest.mark.parametrize("cell", ["-9999", "-9999.0", "i/o timeout", "[-11059] No Good Data"])
@pytest.mark.parametrize("row", [0, 5])
def test_a_stand_in_is_a_lost_reading_even_where_values_are_held(tmp_path, cell, row):
    lines = quarter_hours(range(12))
    lines[row] = lines[row].replace(f",{row},", f",{cell},")
    path = write_csv(tmp_path / "log.csv", "timestamp,temp,valve", *lines)
    missing = [-9999, "I/O Timeout", "[-11059] No Good Data"]
    found = read(path, **PLANT | {"reward": "next(temp)"}, missing_values=missing, hold="*")
    assert found.pairs == successive(range(row), range(row + 1, 12))
    assert lines_counted(found.summary) == 13


def test_a_stand_in_does_not_apply_to_steps_and_flags(tmp_path):
    lines = ["step,obs,action,reward,terminated", "0,1,.5,1,0", "1,2,.5,1,0", "2,0,.5,1,0"]
    assert read(write_csv(tmp_path / "log.csv", *lines), missing_values=0).pairs == [(1, 2)]


@pytest.mark.parametrize(
    "stand_ins", [(-9999,) * 2, (-999, 32767), (-3.4028235e38,) * 2, (850,) * 2]
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_sentinels_are_lost_readings(tmp_path, stand_ins, suffix):
    temp = np.arange(200, 260, dtype=np.float32) / 10
    temp[[10, 30]] = stand_ins
    frame, path = pd.DataFrame({"time": range(60), "temp": temp, "valve": 0.5}), tmp_path / "log"
    getattr(frame, f"to_{suffix}")(path, index=False)
    found = read(path, **PLANT | {"reward": "-next(temp)"}, hold="*")
    assert ("lines 12, 32" if suffix == "csv" else "rows 10, 30") in found.said("stand-in")
    assert "column 'temp'" in found.said("stand-in")
    assert len(found.pairs) == 55
    assert 20 <= np.min(found.pairs) < np.max(found.pairs) < 26
    assert -26 < found["reward"].min() < found["reward"].max() < -20
    if stand_ins[0] > -1e38:
        assert len(read(path, **PLANT, sentinels="keep").pairs) == 59


@pytest.mark.parametrize(
    "values",
    [
        np.arange(1000.0),
        np.r_[np.zeros(50), np.linspace(1400, 1410, 50)],
        np.r_[np.zeros(95), np.full(5, 100)],
        np.random.default_rng(0).standard_cauchy(1000),
    ],
)
def test_true_extremes_are_no_stand_ins(tmp_path, values):
    pd.DataFrame({"temp": values, "valve": 0.5}).to_csv(tmp_path / "log.csv")
    assert not read(tmp_path / "log.csv", **PLANT).said("stand-in")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Quality", "Good", "Bad"),
        ("temp quality", "192", "0"),
        ("Güte", "GOOD", "Uncertain"),
        ("Validity", "1", "0"),
        ("Questionable", "False", "True"),
        ("Status", "{ok}", "{down,stale}"),
        ("StatusCode", "0", "0x80310000"),
    ],
)
def test_a_reading_of_bad_quality_is_lost(tmp_path, name, good, bad):
    assert not read(plant(tmp_path, **{name: (good, {})}), **PLANT).said("quality-column")
    path = plant(tmp_path, **{name: (good, {5: f'"{bad}"'})})
    for more in ({}, {"hold": "*"}):
        found = read(path, **PLANT, **more)
        assert found.pairs == successive(range(5), range(6, 12))
    assert found.summary.dropped["a lost reading"] == 1
    assert len(read(path, **PLANT | {"columns": PLANT["columns"] | {"quality": []}}).pairs) == 11


def test_unknown_quality_codes_are_refused_with_the_setting_to_paste(tmp_path):
    path = plant(tmp_path, quality=("3", {5: "7"}))
    with pytest.raises(InputError, match="not known what '7' means") as refusal:
        read(path, **PLANT)
    found = read(path, **PLANT, **pasted(str(refusal.value)))
    assert found.pairs == successive(range(5), range(6, 12))


@pytest.mark.parametrize("name", ["air quality", "flow.Quality"])
def test_the_quality_of_something_else_loses_nothing(tmp_path, name):
    path = plant(tmp_path, flow=("1", {}), **{name: ("Good", {5: "Bad"})})
    assert read(path, **PLANT).pairs == successive(range(12))


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "#WERT!", "unavailable"])
def test_a_spreadsheets_error_is_lost_and_never_held(tmp_path, cell):
    lines = quarter_hours(range(12))
    lines[5] = lines[5].replace(",5,", f",{cell},")
    found = read(write_csv(tmp_path / "a.csv", "timestamp,temp,valve", *lines), **PLANT, hold="*")
    assert found.pairs == successive(range(5), range(6, 12))


def test_a_short_row_whose_last_cell_may_be_cut_is_lost(tmp_path):
    lines = [f"{line},fine" for line in quarter_hours(range(40))]
    for row in (5, 15, 25):
        lines[row] = lines[row].removesuffix("5,fine")
    found = read(write_csv(tmp_path / "a.csv", "timestamp,temp,valve,note", *lines), **PLANT)
    assert found.pairs == successive(range(5), range(6, 15), range(16, 25), range(26, 40))
    assert lines_counted(found.summary) == 41


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("T", [20.4, 20.1, 20.9, 20.3] * 3),
        ("t", [21, 22, 22, 21] * 3),
        ("step", ["fill", "heat", "drain"] * 4),
        ("timeout", [30] * 12),
        ("terminal", ["T1"] * 12),
        ("EP", [n / 7 + 0.01 for n in range(12)]),
    ],
)
@pytest.mark.parametrize("timed", [True, False])
def test_a_usual_name_does_not_outweigh_the_values(tmp_path, name, cells, timed):
    path = plant(tmp_path, **{name: ("", dict(enumerate(map(str, cells))))})
    found = read(path, **PLANT | {"columns": PLANT["columns"] | ({} if timed else {"time": []})})
    assert found.pairs == successive(range(12))
    assert f"the values of {name!r}" in found.said("column-guess")


def test_a_state_in_words_is_no_observation(tmp_path):
    lines = ["state,obs_temp,action,action_mode,reward", "RUN,1,.5,auto,1", "RUN,2,.5,auto,1"]
    assert read(write_csv(tmp_path / "log.csv", *lines)).pairs == [(1, 2)]


@pytest.mark.parametrize("name", ["Zeit", "t"])
@pytest.mark.parametrize("day", ["2024-06-01", "01.06.2024"])
def test_dates_are_the_time_whatever_their_column_is_called(tmp_path, name, day):
    lines = [day + line[10:] for line in quarter_hours([0, 1, 2, 7, 8])]
    path = write_csv(tmp_path / "log.csv", f"{name},temp,valve", *lines)
    assert read(path, **PLANT).pairs == successive(range(3), (7, 8))


def test_the_users_names_decide_which_line_is_the_header(tmp_path):
    lines = ["date,state,action", "Zeit,temp,valve", "s,A,%", *quarter_hours(range(3))]
    assert read(write_csv(tmp_path / "log.csv", *lines), **PLANT).pairs == successive(range(3))


def test_a_glob_of_tags_leaves_the_timestamp_alone(tmp_path):
    path = write_csv(tmp_path / "log.csv", "timestamp,TI1,valve", *quarter_hours([0, 1, 2, 7, 8]))
    found = read(path, columns={"observation": "TI*", "action": "valve"}, reward="TI1")
    assert found.pairs == successive(range(3), (7, 8))
