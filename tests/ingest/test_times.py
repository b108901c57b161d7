from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from pydantic import ValidationError
from support.logs import PLANT, look, quarter_hours, read, successive, write_csv

from rlpipe.errors import InputError

NEW_YORK = ZoneInfo("America/New_York")
AUTUMN, SPRING = datetime(2024, 11, 3, 2, tzinfo=UTC), datetime(2024, 3, 10, 3, tzinfo=UTC)


def logged(folder, times, name="log.csv", first=0):
    lines = [f'"{time}",{n},0.5' for n, time in enumerate(times, first)]
    return write_csv(folder / name, "timestamp,temp,valve", *lines)


def local(start, minutes=15, rows=40, pattern="%Y-%m-%d %H:%M:%S", jitter=0):
    moments = (start + timedelta(minutes=minutes * n, seconds=n * jitter % 11) for n in range(rows))
    return [moment.astimezone(NEW_YORK).strftime(pattern) for moment in moments]


@pytest.mark.parametrize(
    "times",
    [
        ["2024-06-30 23:00:00", "2024-06-30 24:00:00", "2024-07-01 01:00:00"],
        ["30.06.2024 23:00", "30.06.2024 24:00", "01.07.2024 01:00"],
        [" 06/30  23:00:00", " 06/30  24:00:00", " 07/01  01:00:00"],
        [" 02/28  23:00:00", " 02/28  24:00:00", " 03/01  01:00:00"],
        ["02/28 23:00", "02/29 00:00", "02/29 01:00"],
        ["12/31 23:00", "01/01 00:00", "01/01 01:00"],
        ["Jun 30 23:00:00", "Jul  1 00:00:00", "Jul  1 01:00:00"],
        ["Sun Jun 30 23:00:00 2024", "Mon Jul  1 00:00:00 2024", "Mon Jul  1 01:00:00 2024"],
        ["03-Nov-24 1:00:00 AM EDT", "03-Nov-24 1:00:00 AM EST", "03-Nov-24 2:00:00 AM EST"],
        ["2024-06-30 23:00:00,000", "2024-07-01 00:00:00:000", "2024-07-01 01:00:00.0000000"],
        ["2024-06-30T23:00+02:00[Europe/Berlin]", "2024-06-30 22:00 UTC", "2024-07-01 0:00 GMT+1"],
        ["20240630T230000Z", "20240701T000000Z", "20240701T010000Z"],
        ["2024-06-30 23.00.00", "2024-07-01_00-00-00", "2024/07/01 01.00.00"],
        ["2024-06-30 23:00", "2024-07-01", "2024年7月1日 1:00"],
        ["20240630230000", "20240701000000", "20240701010000"],
        ["23:00:00 30/06/2024", "00:00:00 01/07/2024", "01:00:00 01/07/2024"],
        ["0 days 23:00:00", "1 days 00:00:00", "1 day, 1:00:00"],
        ["23:00:00", "24:00:00", "25:00:00"],
        ["0 s", "60 min", "2 h"],
    ],
    ids=lambda times: times[1],
)
def test_times_as_loggers_and_simulators_write_them(tmp_path, times):
    found = read(logged(tmp_path, times), **PLANT, max_gap="1h")
    assert (found.pairs, found.summary.period) == ([(0, 1), (1, 2)], 3600)


@pytest.mark.parametrize("time_format", [None, "%m/%d %H:%M:%S"])
def test_a_simulators_days_without_a_year(tmp_path, time_format):
    times = [f" 06/{day:02}  {hour:02}:00:00" for day in (1, 2, 3) for hour in range(1, 25)]
    found = read(logged(tmp_path, times), **PLANT, time_format=time_format)
    assert found.pairs == successive(range(72))


@pytest.mark.parametrize("timezone", [None, "America/New_York"])
@pytest.mark.parametrize("grid", [None, "15min"])
@pytest.mark.parametrize(("jitter", "backwards"), [(0, False), (3, False), (0, True)])
def test_the_hour_that_comes_twice_keeps_its_order(tmp_path, timezone, grid, jitter, backwards):
    path = logged(tmp_path, local(AUTUMN, jitter=jitter))
    header, *lines = path.read_text().splitlines()
    write_csv(path, header, *(lines[::-1] if backwards else lines))
    found = read(path, **PLANT, timezone=timezone, grid=grid)
    assert found.pairs == successive(range(40))
    assert bool(found.said("clock-change")) == (timezone is None)


@pytest.mark.parametrize("timezone", [None, "America/New_York"])
def test_exports_that_overlap_where_clocks_go_back(tmp_path, timezone):
    logged(tmp_path, local(AUTUMN)[:30], "a.csv")
    logged(tmp_path, local(AUTUMN)[5:], "b.csv", first=5)
    assert read(tmp_path / "*.csv", **PLANT, timezone=timezone).pairs == successive(range(40))


def test_an_hourly_log_needs_its_zone_or_is_cut(tmp_path):
    path = logged(tmp_path, local(AUTUMN, minutes=60, rows=8))
    assert read(path, **PLANT, timezone="America/New_York").pairs == successive(range(8))
    assert read(path, **PLANT).pairs == successive(range(3), range(4, 8))


@pytest.mark.parametrize("timezone", [None, "America/New_York"])
def test_an_export_sorted_by_local_time_is_cut_at_the_doubled_hour(tmp_path, timezone):
    header, *lines = logged(tmp_path, local(AUTUMN)).read_text().splitlines()
    found = read(
        write_csv(tmp_path / "log.csv", header, *sorted(lines)), **PLANT, timezone=timezone
    )
    assert {*successive(range(12), range(20, 40))} <= {*found.pairs} <= {*successive(range(40))}


def test_the_zone_closes_the_gap_in_spring_and_leaves_stated_zones_alone(tmp_path):
    path = logged(tmp_path, local(SPRING)[:30], "a.csv")
    assert read(path, **PLANT).pairs == successive(range(16), range(16, 30))
    times = pd.date_range(SPRING, periods=40, freq="15min")[30:]
    pd.DataFrame({"timestamp": times, "temp": range(30, 40), "valve": 0.5}).to_parquet(
        tmp_path / "b"
    )
    found = read([path, tmp_path / "b"], **PLANT, timezone="America/New_York")
    assert found.pairs == successive(range(40))


def test_a_wrong_zone_is_noticed(tmp_path):
    lines = quarter_hours(range(20), "2024-03-10")
    path = write_csv(tmp_path / "log.csv", "timestamp,temp,valve", *lines)
    with pytest.raises(InputError, match="line 10"):
        read(path, **PLANT, timezone="America/New_York")
    with pytest.raises(ValidationError, match="such as Europe/Berlin"):
        look(path, **PLANT, timezone="Europe/Berln")


def test_a_clock_that_is_set_back_cuts_the_episode(tmp_path):
    minutes = [*range(20), *range(12, 30)]
    found = read(logged(tmp_path, [f"2024-06-01 08:{n:02}" for n in minutes]), **PLANT)
    assert found.pairs == successive(range(20), range(20, 38))


def test_rows_that_were_written_late_are_only_sorted(tmp_path):
    lines = quarter_hours([0, 1, 4, 5, 2, 3, 6, 7, 8, 7, 8, 9])
    found = read(write_csv(tmp_path / "log.csv", "timestamp,temp,valve", *lines), **PLANT)
    assert found.pairs == successive(range(10))


@pytest.mark.parametrize(("step", "period"), [(1 / 96, 900), (0.1, 0.1)])
def test_serial_dates_are_told_from_seconds_by_their_decimals(tmp_path, step, period):
    lines = [f"{45456 + n * step:.10f},{n},0.5" for n in range(12)]
    path = write_csv(tmp_path / "log.csv", "time,temp,valve", *lines)
    assert look(path, **PLANT).period == period
