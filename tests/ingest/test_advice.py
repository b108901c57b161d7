"""Each refusal's advice is followed as it is printed, and the log then reads."""

import json
import re
import shutil
import zipfile

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import yaml
from support.cli import rlpipe
from support.logs import PLANT, look, quarter_hours, read, steps, write_csv, write_hdf5

from rlpipe import save_log
from rlpipe.errors import InputError

HEADER, LINES = "timestamp,temp,valve", quarter_hours(range(8))
STEPS = "episode,obs,action,reward"
SPARSE = [f"{n // 5},{n},.5,{int(n % 5 == 4)},{int(n % 5 == 4)}" for n in range(15)]
READINGS = [f"{tag},{line[:19]},{n}.5" for n, line in enumerate(LINES) for tag in ("temp", "valve")]
JSON_LINES = [json.dumps({"obs": n, "action": 0.5, "reward": 1}) for n in range(5)]
CAR = PLANT | {"env": "MountainCarContinuous-v0"}
FLOWS = [f"{HEADER},flow", *(f"{line},{n / 8}" for n, line in enumerate(LINES))]


def changed(row, line):
    return [HEADER, *LINES[:row], line, *LINES[row + 1 :]]


def refusal(path, settings):
    """With the findings beside it, as `inspect` prints them."""
    with pytest.raises(InputError) as raised:
        read(path, **settings)
    try:
        return "\n".join(finding.message for finding in look(path, **settings).findings)
    except InputError:
        return str(raised.value)


def with_setting(settings, key, value):
    if key.startswith("columns."):
        return settings | {"columns": settings.get("columns", {}) | {key[8:]: value}}
    return settings | {key: value}


def dated(pattern):
    times = pd.date_range("2025-05-09 23:40:07.25", periods=40, freq="min")
    return [HEADER, *(f'"{time.strftime(pattern)}",{n},0.5' for n, time in enumerate(times))]


@pytest.mark.parametrize(
    "pattern",
    [
        "%d/%m/%Y %H:%M",
        "%d/%m/%Y %H:%M:%S",
        "%d-%m-%y %H:%M:%S.%f",
        "%m/%d/%Y %I:%M:%S %p",
        "%m/%d/%y, %I:%M %p EDT",
        "%H:%M:%S %d/%m/%Y",
        "%d/%m/%Y %H:%M:%S,%f +02:00",
    ],
)
def test_the_suggested_time_format_reads_every_row(tmp_path, pattern):
    path = write_csv(tmp_path / "log.csv", *dated(pattern))
    day_first, month_first = re.findall(r"`data\.time_format: (.*?)`", refusal(path, PLANT))
    chosen = yaml.safe_load(day_first if pattern.find("%d") < pattern.find("%m") else month_first)
    assert len(read(path, **PLANT, time_format=chosen).pairs) == 39


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        (changed(3, LINES[3][:19] + ",Bad Input,0.5"), PLANT),
        ([HEADER, *(f"soon{n},{n},0.5" for n in range(8))], PLANT),
        ([HEADER, *(f"{LINES[n % 2][:19]},{n},0.5" for n in range(40))], PLANT),
        ([f"{HEADER},done", *(f"{line},0" for line in LINES)], PLANT | {"grid": "15min"}),
        ([f"{STEPS},fertig", *SPARSE], {"columns": {"done": []}}),
        ([f"{STEPS},action_mask", *SPARSE], {"ends": "all", "action_kind": "continuous"}),
        ([STEPS, *(f"0,{n},{n * 9000},1" for n in range(5))], {"action_kind": "discrete"}),
        ([f"{HEADER},quality", *(f"{line},{n // 7}" for n, line in enumerate(LINES))], PLANT),
        (
            ["tag,time,value", *READINGS, "temp,2024-06-01 02:00:00,I/O Timeout"],
            PLANT,
        ),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_every_setting_that_a_refusal_prints_lets_the_log_read(tmp_path, lines, settings):
    path = write_csv(tmp_path / "log.csv", *lines)
    text = refusal(path, settings)
    text = "\n".join(line for line in text.splitlines() if "read as a cut-off" not in line)
    printed = re.findall(r"`data\.([\w.]+): (.*?)`|^  data\.(keep): (.*)", text, re.MULTILINE)
    assert printed
    for key, value in (filter(None, each) for each in printed):
        assert read(path, **with_setting(settings, key, yaml.safe_load(value))).pairs


def named(**columns):
    return {"columns": PLANT["columns"] | columns}


@pytest.mark.parametrize(
    ("lines", "settings", "advice", "followed"),
    [
        (changed(3, "x,y,z,1,2"), PLANT, "data.bad_rows to drop_rows", {"bad_rows": "drop_rows"}),
        (changed(7, LINES[7][:21]), PLANT, "data.bad_rows to drop_rows", {"bad_rows": "drop_rows"}),
        (
            [STEPS, "0,1,.5,1", "0,,.5,1", "1,1,.5,1", "1,2,.5,1"],
            {},
            "or drop_episodes",
            {"bad_rows": "drop_episodes"},
        ),
        (["obs;action;reward", "1,234;0;1", "2;1;1"], {}, "data.decimal", {"decimal": ","}),
        ([HEADER, *LINES], {"reward": "-temp"}, "Map them", named()),
        ([HEADER, *LINES], named(), "compute it with data.reward", {"reward": "-temp"}),
        ([HEADER, *LINES], named(), "in data.columns.reward", named(reward="valve")),
        ([HEADER, *LINES], PLANT | named(action="vlave"), "Did you mean 'valve'", named()),
        (LINES, {"reward": "1"}, "columns are '0', '1', '2'", named(observation=1, action=2)),
        (
            ["a,b,c", *READINGS],
            PLANT,
            "data.columns.tag, value and time",
            named(tag="a", time="b", value="c"),
        ),
        (["tag,b,c", *READINGS], PLANT | named(tag="tag"), "data.columns.value", named(value="c")),
        (
            ["tag,time,value,unit", *(f"{r}{u},{u}" for r in READINGS * 3 for u in (1, 9))],
            PLANT,
            "data.columns.episode, or choose one with data.keep",
            named(episode="unit"),
        ),
        (
            ["x,temp,valve", *(f"{n},{n},0.5" for n in range(8))],
            PLANT | {"grid": 1},
            "in data.columns.time",
            named(time="x"),
        ),
        (
            ["x,temp,valve", *(f"{n},{n},0.5" for n in range(8))],
            PLANT | {"max_gap": 2},
            "in data.columns.time",
            named(time="x"),
        ),
        (
            [HEADER, *(f"day 1 minute {n},{n},0.5" for n in range(8))],
            PLANT,
            "'day 1 minute 0'. data.time_format",
            {"time_format": "day %d minute %M"},
        ),
        ([HEADER, *LINES], PLANT | {"max_gigabytes": 1e-8}, "Raise", {"max_gigabytes": 1}),
        ([HEADER, *LINES], PLANT | {"ends": "short"}, "or data.time_limit", {"time_limit": 99}),
        (
            [HEADER, *LINES],
            PLANT | {"normalized_actions": True},
            "or data.action_bounds",
            {"action_bounds": (0, 100)},
        ),
        (
            ["obs,action", "[1 2],.5", "[3 4],.5"],
            {"reward": "obs"},
            "as in obs[0]",
            {"reward": "obs[0]"},
        ),
        (
            [f"{HEADER},mode", *(f"{line},AUTO" for line in LINES)],
            PLANT | {"keep": "mode == AUTO"},
            "mode == 'AUTO'",
            {"keep": "mode == 'AUTO'"},
        ),
        (
            [f"{HEADER},mode", *(f"{line},AUTO" for line in LINES)],
            PLANT | named(observation=["temp", "mode"]),
            "choose other columns in data.columns",
            named(),
        ),
        (
            FLOWS,
            CAR | named(observation=["temp", "valve"], action=["valve", "flow"]),
            "data.columns.action chooses",
            named(observation=["temp", "valve"], action="flow"),
        ),
        (
            FLOWS,
            CAR | named(action="flow"),
            "data.columns.observation chooses",
            named(observation=["temp", "valve"], action="flow"),
        ),
        ([HEADER, *LINES], PLANT | {"grid": 1e6}, "It is in seconds", {"grid": 900}),
        (
            [HEADER, *LINES],
            PLANT | {"action_bounds": (100, 0)},
            "each low below its high",
            {"action_bounds": (0, 100)},
        ),
        (
            [f"{HEADER},line", *(f"{LINES[n % 8][:19]},{n},.5,{n // 8}" for n in range(40))],
            PLANT,
            "data.columns.episode should name",
            named(episode="line"),
        ),
        (
            ["tag,time,value,unit", *(f"{r}{u},{u}" for r in READINGS * 3 for u in (1, 9))],
            PLANT,
            "choose one with data.keep",
            {"keep": "unit == 9"},
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_advice_in_words(tmp_path, lines, settings, advice, followed):
    path = write_csv(tmp_path / "log.csv", *lines)
    assert advice in refusal(path, settings)
    assert read(path, **settings | followed).pairs


def with_temps(*cells, header="obs,action,reward"):
    return "\n".join([header, *(f"{cell},0,1" for cell in cells), ""])


@pytest.mark.parametrize(
    ("text", "advice", "mended"),
    [
        (with_temps("1 °C", "2 °C", "3 °F"), "in one unit", with_temps("1 °C", "2 °C", "3 °C")),
        (with_temps("1 °C", "2 °C", "3 °F"), "or without any", with_temps(1, 2, 3)),
        (with_temps(*["[1 ... 3]"] * 3), ".tolist()", with_temps(*['"[1, 2, 3]"'] * 3)),
        (
            with_temps("1,5,2", "2,5,2", "3,5,2"),
            "semicolons between the cells",
            "obs;action;reward\n1,5;0;1\n2,5;0;1\n3,5;0;1\n",
        ),
        (
            with_temps("1,5,2", "2,5,2", "3,5,2"),
            "give each column a name",
            with_temps("1,5,2", "2,5,2", "3,5,2", header="obs_0,obs_1,obs_2,action,reward"),
        ),
        ("obs\n1\n2\n3\n", "commas, semicolons or tabs", with_temps(1, 2, 3)),
        ("\n".join(JSON_LINES[:3])[:-3], "Mend it", "\n".join(JSON_LINES[:3])),
        (f"[{JSON_LINES[0]}, 2, 3]", "a list of objects", f"[{','.join(JSON_LINES[:3])}]"),
    ],
    ids=lambda each: each[:12],
)
def test_advice_to_write_the_text_otherwise(tmp_path, text, advice, mended):
    (path := tmp_path / "log.txt").write_text(text, encoding="utf-8")
    assert advice in refusal(path, {})
    path.write_text(mended, encoding="utf-8")
    assert len(read(path).pairs) == 2


def test_advice_about_json(tmp_path, monkeypatch):
    (path := tmp_path / "log.json").write_text("\n".join(JSON_LINES)[:-3])
    assert "data.bad_rows to drop_rows" in refusal(path, {})
    assert len(read(path, bad_rows="drop_rows").pairs) == 3

    monkeypatch.setattr("rlpipe.ingest.readers.json_lines.LONGEST_LINE", 100)
    path.write_text(json.dumps(list(map(json.loads, JSON_LINES)), indent=1))
    assert "one step on each line" in refusal(path, {})
    assert len(read(write_csv(path, *JSON_LINES)).pairs) == 4


def test_advice_about_arrays(tmp_path):
    arrays, path = steps(), tmp_path / "log.npz"
    np.savez(path, **arrays | {"actions": arrays["actions"].astype(object)})
    assert "Save it as an array of numbers" in refusal(path, {})
    np.savez(path, **arrays, camera=np.zeros((6, 32, 32, 3), np.uint8))
    seeing = {"columns": {"observation": ["observations", "camera"]}}
    assert "Name other arrays in data.columns.observation" in refusal(path, seeing)
    assert len(read(path, columns={"observation": "observations"}).pairs) == 4

    other = write_hdf5(tmp_path / "other.h5", actions=arrays["actions"])
    link = h5py.ExternalLink(str(other), "actions")
    path = write_hdf5(tmp_path / "log.h5", **arrays | {"actions": link})
    assert "Copy its contents into the file itself" in refusal(path, {})
    assert len(read(write_hdf5(path, **arrays)).pairs) == 4


def test_a_formula_that_does_not_fit_a_log_fits_its_converted_table(tmp_path):
    write_hdf5(path := tmp_path / "log.h5", **steps())
    assert rlpipe("convert", path, "--out", tmp_path / "minari-v0").status == 0
    formula = {"reward": "-obs_0"}
    assert "the table that `rlpipe convert` writes" in refusal(tmp_path / "minari-v0", formula)
    assert rlpipe("convert", tmp_path / "minari-v0", "--out", tmp_path / "log.csv").status == 0
    assert read(tmp_path / "log.csv", **formula)["reward"].tolist() == [0, -1, -100, -101]


def test_advice_about_the_file_itself(tmp_path):
    frame = pd.DataFrame({name: np.ravel(values) for name, values in steps().items()})
    frame.to_pickle(path := tmp_path / "log.pkl")
    assert "numpy.savez, or its table as Parquet" in refusal(path, {})
    np.savez(tmp_path / "log.npz", **steps())
    frame.to_parquet(tmp_path / "log.parquet")
    save_log(tmp_path / "saved.parquet", steps())
    for name in ("log.npz", "log.parquet", "saved.parquet"):
        assert len(read(tmp_path / name).pairs) == 4

    with zipfile.ZipFile(path := tmp_path / "logs.zip", "w") as archive:
        archive.writestr("a.csv", "\n".join([HEADER, *LINES[:4]]))
        archive.writestr("b.csv", "\n".join([HEADER, *LINES[4:]]))
    assert "Unpack it, and name the folder" in refusal(path, PLANT)
    shutil.unpack_archive(path, tmp_path / "logs")
    assert len(read(tmp_path / "logs", **PLANT).pairs) == 7

    book = openpyxl.Workbook()
    for name, header in (
        ("Data", HEADER),
        ("Other", "timestamp,temp,flow"),
        ("Bad", "temp,temp,valve"),
    ):
        for line in (header, *LINES):
            (book[name] if name in book else book.create_sheet(name)).append(line.split(","))
    book.save(path := tmp_path / "log.xlsx")
    assert "data.sheet chooses the sheets" in refusal(path, PLANT)
    assert len(read(path, **PLANT, sheet="Data").pairs) == 7

    (path := tmp_path / "log.csv").write_bytes(
        "\n".join([f"{HEADER},mode", *(f"{line},Пуск" for line in LINES)]).encode("cp1251")
    )
    keep = PLANT | {"keep": "mode == 'Пуск'"}
    assert "set data.encoding" in refusal(path, keep)
    assert len(read(path, **keep, encoding="cp1251").pairs) == 7
