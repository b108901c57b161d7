"""Exports of historians, dashboards and loggers. All hold the same forty minutes of one loop."""

import json
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pytest
from support.logs import look, read, said, write_csv

from rlpipe.config.load import load_pipeline
from rlpipe.errors import InputError
from rlpipe.operations.starter import write_starter
from rlpipe.pipeline import run_of
from rlpipe.stages.ingest import ingest

MINUTES = range(40)
TIMES = [datetime(2025, 5, 14, 8) + timedelta(minutes=n) for n in MINUTES]
TAGS = {"temp": [20 + n / 4 for n in MINUTES], "valve": [30.5 + n * 7 % 23 for n in MINUTES]}
ROWS = list(zip(TIMES, *TAGS.values(), strict=True))


def settings(temp="temp", valve="valve", **columns):
    columns |= {"observation": temp, "action": valve}
    return {"columns": columns, "reward": f"-abs(next(`{temp}`) - 21)"}


def assert_whole(found, valve=TAGS["valve"], lost=None):
    rows = [n for n in range(39) if lost not in (n, n + 1)]
    assert found.pairs == [(TAGS["temp"][n], TAGS["temp"][n + 1]) for n in rows]
    assert found["action"].tolist() == [valve[n] for n in rows]


def lines_of(*columns):
    """Columns of different lengths, side by side."""
    return [
        ",".join(str(each[n]) if n < len(each) else "" for each in columns)
        for n in range(max(map(len, columns)))
    ]


@pytest.mark.parametrize(
    ("header", "time"),
    [
        ("temp Time,temp,valve Time,valve", None),
        ("temp Time,temp,valve Time,valve", "temp Time"),
        ("time,temp,valve_timestamp,valve", "time"),
        ('"temp Time","temp ValueY","valve Time","valve ValueY"', None),
        ("Time,temp,Time,valve", None),
        ("Time,temp,Time.1,valve", "Time"),
        ("t1,temp,t2,valve", None),
        ("Pen A Time,temp,Pen B Time,valve", None),
        (",temp,,valve", None),
        ("temp,,valve,", None),
        ("temp,,valve,\nTimestamp,Value,Timestamp,Value", None),
    ],
)
def test_each_tag_may_have_a_time_column_of_its_own(tmp_path, header, time):
    lines = lines_of(TIMES, TAGS["temp"], TIMES[::4], TAGS["valve"][::4])
    found = read(write_csv(tmp_path / "log.csv", header, *lines), **settings(time=time))
    assert_whole(found, np.repeat(TAGS["valve"][::4], 4))


@pytest.mark.parametrize(
    ("header", "order"),
    [
        ("temp,temp time,valve,valve time", "tTvV"),
        ("temp time,valve time,temp,valve", "TVtv"),
        ("Date,Time,temp,Date,Time,valve", "dctDCv"),
        ("temp Time (s),temp,valve Time (s),valve", "stSv"),
        ("time,temp,valve_time,valve", "stSv"),
    ],
)
def test_own_time_columns_in_other_places(tmp_path, header, order):
    days, clocks = [t.date() for t in TIMES], [t.time() for t in TIMES]
    columns = {"T": TIMES, "V": TIMES[::4], "t": TAGS["temp"], "v": TAGS["valve"][::4]}
    columns |= {"d": days, "c": clocks, "D": days[::4], "C": clocks[::4]}
    columns |= {"s": MINUTES, "S": MINUTES[::4]}
    path = write_csv(tmp_path / "log.csv", header, *lines_of(*map(columns.get, order)))
    assert_whole(read(path, **settings()), np.repeat(TAGS["valve"][::4], 4))


def test_rows_may_stop_short_and_names_may_differ_in_their_last_word(tmp_path):
    lines = [
        line.rstrip(",") for line in lines_of(TIMES, TAGS["temp"], TIMES[::4], TAGS["valve"][::4])
    ]
    path = write_csv(tmp_path / "log.csv", "temp X,temp Y,valve X,valve Y", *lines)
    assert_whole(read(path, **settings("temp Y", "valve Y")), np.repeat(TAGS["valve"][::4], 4))


def test_each_tags_quality_is_its_own(tmp_path):
    good, lines = ["Good"] * 40, ["Time,flow,Quality,Time,temp,Quality,Time,valve,Quality"]
    bad = [[*good[:row], "Bad", *good[row + 1 :]] for row in (9, 20)]
    lines += lines_of(
        TIMES, MINUTES, bad[0], TIMES, TAGS["temp"], bad[1], TIMES, TAGS["valve"], good
    )
    assert_whole(read(write_csv(tmp_path / "log.csv", *lines), **settings()), lost=20)


@pytest.mark.parametrize(
    "header", ["time,serviced,temp,valve", "Time (UTC),Time (local),temp,valve"]
)
def test_another_column_of_dates_is_no_tags_time(tmp_path, header):
    lines = lines_of(TIMES, TIMES[:1] * 40, *TAGS.values())
    found = read(write_csv(tmp_path / "log.csv", header, *lines), **settings())
    assert_whole(found)
    assert found.summary.sources[0].format == "CSV"


NIAGARA = "Timestamp,Trend Flags,Status,Value (°C)"


@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("{n}.csv", "time,{tag}", "{time},{value}"),
        ("{tag}.csv", "time,value", "{time},{value}"),
        ("{tag}_2025-05-14.csv", "Date;Present Value", "{time};{value}"),
        ("{tag}/2025-05.csv", "time,value,unit", "{time},{value},x"),
        ("{tag}.txt", "", "{time:%Y-%m-%dT%H:%M} {value}"),
        ("{n}.csv", "Point: {tag}\ntime,value", "{time},{value}"),
        ("{n}.csv", "Point Name,{tag}\nUnits:,x\n\ntime,value", "{time},{value}"),
        (
            "{n}.csv",
            "\ufeffhistory:Station/{tag}\n\n" + NIAGARA,
            "{time:%d-%b-%y %I:%M:%S %p} EDT,{{ }},{{ok}},{value} °C",
        ),
    ],
)
def test_a_file_for_each_tag_is_joined_by_time(tmp_path, name, header, line):
    for n, (tag, values) in enumerate([*TAGS.items(), ("outdoor_temp", MINUTES)]):
        (path := tmp_path / "logs" / name.format(n=n, tag=tag)).parent.mkdir(0o755, True, True)
        lines = [line.format(time=t, value=v) for t, v in zip(TIMES, values, strict=True)]
        write_csv(path, header.format(tag=tag), *lines)
    found = read(tmp_path / "logs", **settings())
    assert_whole(found)
    assert (
        "outdoor_temp" in found.summary.sources[0].unused or "Point" in header or "hist" in header
    )
    with pytest.raises(InputError, match=r"no column matches 'vlave'"):
        look(tmp_path / "logs", **settings(valve="vlave"))


def test_files_and_sheets_may_each_have_some_of_the_tags(tmp_path):
    write_csv(tmp_path / "a.csv", "time,mode,temp", *lines_of(TIMES, ["AUTO"] * 40, TAGS["temp"]))
    book = openpyxl.Workbook()
    for tag, values in (("valve", TAGS["valve"]), ("flow", MINUTES)):
        sheet = book.create_sheet(tag)
        for row in [("Timestamp", "Value"), *zip(TIMES, values, strict=True)]:
            sheet.append(row)
    book.save(tmp_path / "b.xlsx")
    assert_whole(read(tmp_path / "*.*", **settings(), keep="mode == 'AUTO'"))


def test_two_titles_that_end_alike_are_not_mixed(tmp_path):
    for n, tag in enumerate(["AHU1/temp", "AHU2/temp", "AHU1/valve"]):
        lines = lines_of(TIMES, TAGS[tag[5:]])
        write_csv(tmp_path / f"{n}.csv", f"history:{tag}", "Timestamp,Value", *lines)
    with pytest.raises(InputError, match="may be 'AHU1/temp' or 'AHU2/temp'"):
        look(tmp_path / "*.csv", **settings())
    assert_whole(read(tmp_path / "*.csv", **settings("AHU1/temp")))


def test_a_name_that_says_the_tag_is_part_of_the_datasets_identity(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    for name, values in zip(("a", "temp", "valve"), (MINUTES, *TAGS.values()), strict=True):
        write_csv(logs / f"{name}.csv", "time,value", *lines_of(TIMES, values))
    pipeline = {"name": "x", "data": {"path": "logs"} | settings()}
    file = write_csv(tmp_path / "pipeline.yaml", json.dumps(pipeline))
    first = ingest(run_of(load_pipeline(file)))
    (logs / "temp.csv").rename(logs / "upper.csv")
    (logs / "a.csv").rename(logs / "temp.csv")
    assert ingest(run_of(load_pipeline(file))).mean_return != first.mean_return
    started = load_pipeline(write_starter(tmp_path / "new", str(logs), None))
    assert started.data.columns.action == ["valve"]


@pytest.mark.parametrize("null", ["", "NULL"])
@pytest.mark.parametrize("value", [None, ["floatvalue", "intvalue"]])
def test_a_value_may_be_in_one_of_several_typed_columns(tmp_path, null, value):
    lines = ["tagid,intvalue,floatvalue,stringvalue,datevalue,dataintegrity,t_stamp"]
    for n, (time, temp, valve) in enumerate(ROWS):
        stamp = int(time.timestamp() * 1000)
        lines += [f"1,{null},{temp},{null},{null},{0 if n == 20 else 192},{stamp}"]
        lines += [f"2,{int(valve)},{null},{null},{null},192,{stamp}"]
    found = read(write_csv(tmp_path / "log.csv", *lines), **settings("1", "2", value=value))
    assert_whole(found, np.floor(TAGS["valve"]), lost=20)


@pytest.mark.parametrize(
    "names",
    [
        settings("climate.hall.current_temperature", "number.valve"),
        settings("current_temperature", "number.valve", tag="entity_id"),
        settings("climate.hall", "number.valve", value=["current_temperature", "state"]),
    ],
)
def test_a_reading_may_carry_further_columns(tmp_path, monkeypatch, names):
    monkeypatch.setattr("rlpipe.ingest.tables.header.SAMPLE_ROWS", 30)
    lines = ["entity_id,state,last_changed,current_temperature,hvac_action,temperature"]
    lines += [f"climate.hall,heat,{t.isoformat()}.000Z,{temp},heating,21" for t, temp, _ in ROWS]
    lines += [f"number.valve,{valve},{t.isoformat()}.000Z" for t, _, valve in ROWS]
    lines[20] = f"climate.hall,unavailable,{TIMES[19].isoformat()}.000Z,,,"
    assert_whole(read(write_csv(tmp_path / "log.csv", *lines), **names), lost=19)


def readings(tag, time="Timestamp", value="Value", **more):
    pairs = zip(TIMES, TAGS[tag], strict=True)
    return [{time: t.isoformat(), value: v} | more for t, v in pairs]


def pairs(tag):
    return [[t.timestamp(), v] for t, v in zip(TIMES, TAGS[tag], strict=True)]


@pytest.mark.parametrize(
    ("document", "columns"),
    [
        ({"Links": {}, "Items": [{"Name": tag, "Items": readings(tag)} for tag in TAGS]}, {}),
        (
            [{"tag": tag, "errors": [], "values": readings(tag, "t", "v")} for tag in TAGS],
            {"value": "v"},
        ),
        ({tag: readings(tag, "ts", "value") for tag in TAGS}, {}),
        ({tag: {"times": list(map(str, TIMES)), "values": TAGS[tag]} for tag in TAGS}, {}),
        ({"data": {tag: {"unit": "x", "readings": readings(tag)} for tag in TAGS}}, {}),
        ([readings(tag, "last_changed", "state", entity_id=tag) for tag in TAGS], {}),
        ([{"target": tag, "datapoints": [p[::-1] for p in pairs(tag)]} for tag in TAGS], {}),
        ({"result": [{"metric": {"__name__": tag}, "values": pairs(tag)} for tag in TAGS]}, {}),
        (
            {tag: [{"ts": 1000 * t, "value": str(v)} for t, v in pairs(tag)[::-1]] for tag in TAGS},
            {},
        ),
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_readings_may_be_nested_in_json_under_their_tags(tmp_path, document, columns, indent):
    path = write_csv(tmp_path / "log.json", json.dumps(document, indent=indent))
    assert_whole(read(path, **settings(**columns)))


@pytest.mark.parametrize(
    "change", [{"Value": {"Name": "Scan Off", "Value": 254, "IsSystem": True}}, {"Good": False}]
)
def test_a_state_of_the_historian_is_no_reading(tmp_path, change):
    items = [{"Name": tag, "Items": readings(tag, Good=True)} for tag in TAGS]
    items[0]["Items"][20] |= change
    path = write_csv(tmp_path / "log.json", json.dumps({"Items": items}))
    assert_whole(read(path, **settings()), lost=20)


def test_a_step_that_has_a_list_of_objects_stays_one_row(tmp_path):
    alarms = [{"time": "2025-01-01", "value": 1}] * 2
    rows = [{"time": str(t), "temp": a, "valve": b, "alarms": alarms} for t, a, b in ROWS]
    assert_whole(read(write_csv(tmp_path / "log.jsonl", *map(json.dumps, rows)), **settings()))


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["900 W", "1.00 kW", "0 W", "1.5 MW", "250 mW"], [900, 1000, 0, 1.5e6, 0.25]),
        (["-2.5 °C", "3°C", "1e1 °C"], [-2.5, 3, 10]),
        (['"1,5 m³/h"', '"2,25 m³/h"', "3 m³/h"], [1.5, 2.25, 3]),
        (["293 K", "294.5 K", "295 K"], [293, 294.5, 295]),
        (["900", "1.2 K", "1.5 Mil"], [900, 1200, 1.5e6]),
        (["$900", "$1.20K", "-$1.5M"], [900, 1200, -1.5e6]),
        (["500 ms", "30 s", "1.5 mins"], [0.5, 30, 90]),
        (["400 ppm", "12 ppm", "7 ppm"], [400, 12, 7]),
    ],
)
def test_units_in_cells_lose_their_prefixes(tmp_path, cells, values):
    lines = lines_of(TIMES[: len(cells)], cells, TAGS["valve"][: len(cells)])
    found = read(write_csv(tmp_path / "log.csv", "Time,temp,valve", *lines), **settings())
    assert [*found["observation"], found["next_observation"][-1]] == pytest.approx(values)


@pytest.mark.parametrize(
    ("name", "sign", "scale"),
    [("Value (%)", " %", 1), ("Value (%)", "%", 100), ("Value", " %", 100)],
)
def test_percent_may_be_the_unit_that_a_column_names(tmp_path, name, sign, scale):
    cells = [f"{value}{sign}" for value in TAGS["valve"]]
    write_csv(tmp_path / "valve.csv", f"Timestamp,{name}", *lines_of(TIMES, cells))
    write_csv(tmp_path / "temp.csv", "Timestamp,Value (°C)", *lines_of(TIMES, TAGS["temp"]))
    found = read(tmp_path / "*.csv", **settings())
    assert found["action"] * scale == pytest.approx(TAGS["valve"][:39])


def test_a_change_of_unit_is_refused_and_a_lone_word_is_damage(tmp_path):
    def log(*cells):
        lines = lines_of(TIMES[:4], cells, TAGS["valve"][:4])
        return write_csv(tmp_path / "log.csv", "Time,temp,valve", *lines)

    with pytest.raises(InputError, match="line 4, column 'temp': '70 °F' is in another unit"):
        look(log("20 °C", "21 °C", "70 °F", "71 °F"), **settings())
    assert "line 4" in said(look(log(20, 21, "2 errors", 22), **settings()), "bad-rows")


@pytest.mark.parametrize("title", [[], ["Logger 7, started"]])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_columns_without_a_header_are_named_by_position(tmp_path, title, separator):
    lines = [separator.join(map(str, row)) for row in ROWS]
    path = write_csv(tmp_path / "wide.txt", *title, *lines)
    assert_whole(read(path, **settings("1", "2")))
    lines = [
        separator.join([str(row[0]), "shed", tag, str(row[n]), "ok", "raw"])
        for row in ROWS
        for n, tag in enumerate(TAGS, 1)
    ]
    path = write_csv(tmp_path / "long.txt", *title, *lines)
    assert_whole(read(path, **settings(time=0, tag=2, value=3)))


@pytest.mark.parametrize(
    "preamble",
    [
        ["Model,GL840", "Channels,2", "Interval,60", "Trigger,0"],
        ["Channel,Gain,Offset", "CH1,1.0,0.5", "CH2,2.0,0.25", "Data"],
        ["No,Gain,Offset", "1,1.0,0.5", "2,2.0,0.25"],
        ["Name,Low,High,Alarm", *(f"CH{n},0,100,90" for n in range(500))],
    ],
    ids=lambda lines: lines[0],
)
def test_a_preamble_may_look_like_a_table(tmp_path, preamble):
    lines = [*preamble, "time,temp,valve", *lines_of(TIMES, *TAGS.values())]
    found = read(write_csv(tmp_path / "log.csv", *lines), **settings())
    assert_whole(found)
    assert found.summary.passed_over == {"the header": len(preamble) + 1}


def test_a_table_that_gains_a_column_is_no_preamble(tmp_path):
    lines = lines_of(TIMES, *TAGS.values())
    later = [f"{line},1" for line in lines[10:]]
    path = write_csv(
        tmp_path / "a.csv", "time,temp,valve", *lines[:10], "time,temp,valve,x", *later
    )
    assert_whole(read(path, **settings()))


@pytest.mark.parametrize("x_columns", ["One", "Multi", "No"])
@pytest.mark.parametrize("segments", [1, 4])
def test_labview_measurement_files(tmp_path, x_columns, segments):
    lines = ["LabVIEW Measurement\t", "Writer_Version\t2", "Separator\tTab", "Decimal_Separator\t,"]
    lines += [f"X_Columns\t{x_columns}", "Date\t2025/05/14", "***End_of_Header***\t"]
    for rows in np.array_split(MINUTES, segments):
        lines += ["\t", "Channels\t2\t\t", f"Samples\t{len(rows)}\t{len(rows)}\t"]
        lines += ["Date\t2025/05/14\t2025/05/14\t", "Time\t08:00:00,5\t08:00:00,5\t"]
        lines += [
            "X0\t0,0E+0\t0,0E+0\t",
            "Delta_X\t1,000000\t1,000000\t",
            "***End_of_Header***\t\t",
        ]
        second = "X_Value\t" * (x_columns == "Multi")
        lines += [f"X_Value\ttemp\t{second}valve\tComment"]
        for n in rows:
            x = "" if x_columns == "No" else f"{n:f}"
            cells = [x, f"{ROWS[n][1]:f}", *[x] * bool(second), f"{ROWS[n][2]:f}"]
            lines.append("\t".join(cells).replace(".", ","))
    assert_whole(read(write_csv(tmp_path / "log.lvm", *lines), **settings()))


def test_a_remark_among_rows_without_a_header_loses_none_of_them(tmp_path):
    lines = lines_of(TIMES, *TAGS.values())
    path = write_csv(tmp_path / "log.txt", *lines[:9], "# checked, all well", *lines[9:])
    assert_whole(read(path, **settings("1", "2")))


def test_a_first_reading_that_is_no_number_is_no_header(tmp_path):
    for tag, values in TAGS.items():
        times = [f"{time:%d-%b-%y %H:%M}" for time in TIMES]
        write_csv(tmp_path / f"{tag}.csv", "time,value", *lines_of(times, ["n.a.", *values[1:]]))
    assert "temp.csv, line 2" in said(look(tmp_path / "*.csv", **settings()), "bad-rows")


@pytest.mark.parametrize("lost", ["NULL", "", "#DIV/0!", "I/O Timeout"])
@pytest.mark.parametrize("origin", [0, 1_747_209_600])
def test_nor_is_it_where_times_are_numbers(tmp_path, lost, origin):
    rows = [[tag, "NULL", TAGS[tag][n], origin + 60 * n] for n in MINUTES for tag in TAGS]
    rows[0][2] = lost
    lines = [",".join(map(str, row)) for row in rows]
    path = write_csv(tmp_path / "log.csv", "tagpath,intvalue,floatvalue,t_stamp", *lines)
    found = read(path, **settings(), bad_rows="drop_rows")
    assert_whole(found, lost=0)
    assert lost == "#DIV/0!" or "line 2, column 'intvalue or floatvalue'" in found.said("bad-rows")


def test_files_that_cannot_be_joined_say_why(tmp_path):
    write_csv(tmp_path / "a.csv", "time,temp", *lines_of(MINUTES, TAGS["temp"]))
    write_csv(tmp_path / "b.csv", "time,valve", *lines_of(TIMES, TAGS["valve"]))
    with pytest.raises(InputError, match=r"not joined with b\.csv.*kind of time"):
        look(tmp_path / "*.csv", **settings())
