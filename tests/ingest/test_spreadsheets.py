import bz2
import gzip
import lzma
import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from support.logs import look, read

from rlpipe.errors import InputError
from rlpipe.text import encoding_of

CLEAN = """episode,step,obs_0,obs_1,action,reward,terminated
0,0,1234.5,-0.125,0.5,1.25,false
0,1,1.234,2e-05,-0.75,0,false
0,2,3,4.5,0.25,-2.5,true
1,0,5.5,6,0.125,1,false
1,1,7,8.25,-0.5,2,false
"""
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


SAVED = {
    "semicolons and decimal commas": GERMAN,
    "thousands with dots": GERMAN.replace("1234,5", "1.234,5"),
    "thousands with spaces": GERMAN.replace("1234,5", "1\u202f234,5"),
    "thousands with commas": CLEAN.replace("1234.5", '"1,234.50"'),
    "quoted decimal commas": each_line(lambda line: '"' + line.replace(";", '","') + '"', GERMAN),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "a stated separator": "sep=;\n" + GERMAN,
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": ("Messung für Anlage 3\n" + CLEAN).encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a title": "Run of 3 March, line 2\nExported by,someone\n\n" + CLEAN,
    "a padded title": "Results;;;;;;\n;;;;;;\n" + GERMAN,
    "units below the header": CLEAN.replace("terminated\n", "terminated\n,,m,m/s,N,,\n"),
    "a footer": CLEAN + "\nExported on 3 March 2025\n",
    "a row of totals": CLEAN + "Total,,,,,1.75,\n",
    "blank rows": CLEAN.replace("\n1,0", "\n\n,,,,,,\n  \n1,0") + "\n\n",
    "a repeated header": CLEAN.replace("\n1,0", "\n" + CLEAN.splitlines()[0] + "\n1,0"),
    "comments": "# " + CLEAN.replace("\n1,0", "\n# second run\n1,0"),
    "an empty first and last column": each_line(lambda line: f",{line},"),
    "padding": CLEAN.replace(",", " , "),
    "upper case": CLEAN.upper(),
    "other names": CLEAN.replace("obs_", "Obs ").replace("episode", "Episode ID"),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "no"),
    "1 and 0": CLEAN.replace("true", "1").replace("false", "0.0"),
    "empty for false": CLEAN.replace("false", ""),
    "a true minus sign": CLEAN.replace(",-", ",\u2212"),
    "accountants' negatives": re.sub(r",-([\d.]+)", r",(\1)", CLEAN),
    "percentages": CLEAN.replace(",0.5,", ",50%,"),
    "no final newline": CLEAN.rstrip(),
    "gzip": gzip.compress(GERMAN.encode("utf-16")),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


def saved(folder, content):
    (folder / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "log"


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("shortest", [0, 10**6], ids=["in bulk", "by line"])
def test_a_file_as_people_save_it_gives_the_clean_dataset(tmp_path, monkeypatch, form, shortest):
    monkeypatch.setattr("rlpipe.ingest.readers.splitting.SHORTEST", shortest)
    found = read(saved(tmp_path, SAVED[form]))
    expected = [
        [1234.5, -0.125, 1.234, 2e-5, 0.5, 1.25, 0, 0],
        [1.234, 2e-5, 3, 4.5, -0.75, 0, 0, 0],
        [3, 4.5, 3, 4.5, 0.25, -2.5, 1, 1],
        [5.5, 6, 7, 8.25, 0.125, 1, 0, 1],
    ]
    np.testing.assert_array_equal(found.dataset.table, np.float32(expected))
    assert (found.summary.episodes, found.summary.mean_return) == (2, 0.875)


def test_a_number_that_reads_both_ways_needs_the_decimal_mark(tmp_path):
    path = saved(tmp_path, "obs;action;reward\n1,234;0;1\n2;1;1\n")
    with pytest.raises(InputError, match=r"line 2, column 'obs': '1,234'.*data\.decimal"):
        look(path)
    assert read(path, decimal=",")["observation"][0] == pytest.approx(1.234)
    assert read(path, decimal=".")["observation"][0] == 1234


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("1234.5", "1,234.5"), "line 2 has 8 cells"),
        (CLEAN + "1,2,9,8.2", "line 7 has only 4 of 7 cells"),
        (CLEAN.replace("obs_1", "obs_0"), "several columns are called 'obs_0'"),
        (CLEAN.split("\n", 1)[1], "no header row"),
        (CLEAN.splitlines()[0], "no steps"),
        ("", "empty"),
        (bytes(range(256)), "none of the formats"),
    ],
)
def test_a_broken_table_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content))


STEPS = [f'{{"obs": {n}, "action": "0.5", "reward": 1}}' for n in range(3)]


@pytest.mark.parametrize(
    "content",
    [
        "// exported today\n" + "\n\n".join(STEPS),
        "```json\n" + "\r\n".join(STEPS) + "\n```\n",
        "[" + ",".join(STEPS) + "]",
        "\n".join(STEPS).replace("{", "{\n  ").encode("utf-16"),
    ],
)
def test_json_as_people_save_it(tmp_path, content):
    assert read(saved(tmp_path, content)).pairs == [(0, 1), (1, 2)]


def named_episodes(tmp_path, name):
    rows = [f"{each},{10 * n + k},.5,1" for n, each in enumerate(["a", name, "b"]) for k in (0, 1)]
    return read(saved(tmp_path, "\n".join(["episode,obs,action,reward", *rows]))).pairs


def test_an_episode_whose_name_starts_with_a_hash_is_no_comment(tmp_path):
    assert named_episodes(tmp_path, "#2") == [(0, 1), (10, 11), (20, 21)]


def test_an_episode_called_sum_is_no_row_of_totals(tmp_path):
    assert named_episodes(tmp_path, "Sum") == [(0, 1), (10, 11), (20, 21)]


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1251", "obs_Температура"), ("shift_jis", "obs_温度")]
)
def test_another_encoding_is_reported_until_it_is_named(tmp_path, encoding, name):
    path = saved(tmp_path, f"{name},action,reward\n1,.5,1\n2,.5,1\n".encode(encoding))
    assert "cp1252. If names look wrong, set data.encoding" in read(path).said("encoding")
    found = read(path, encoding=encoding)
    assert (found.dataset.spaces.observation.names, found.said("encoding")) == ((name,), "")


def test_the_whole_file_decides_its_encoding(tmp_path, monkeypatch):
    lines = ["obs,action,reward,mode", *["1,.5,1,Betrieb"] * 30_000, *["2,.5,1,Störung"] * 3]
    path = saved(tmp_path, "\n".join(lines).encode("cp1252"))
    assert set(read(path, keep="mode != 'Störung'").pairs) == {(1, 1)}
    with pytest.raises(InputError, match=r"no cell could hold.*data\.encoding"):
        look(path, keep="mode != 'Стоп'")
    monkeypatch.setattr("rlpipe.ingest.text_files.ENCODING_BYTES", 1000)
    with pytest.raises(InputError, match=r"not all utf-8.*data\.encoding: cp1252"):
        look(path.rename(tmp_path / "longer"))


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz", "zstd"])
def test_a_damaged_archive_is_refused_wherever_the_damage_lies(tmp_path, form):
    whole = SAVED[form]
    for place in range(6, len(whole), 7):
        with suppress(InputError):
            look(saved(tmp_path, whole[:place] + b"\xff\xff" + whole[place + 2 :]))
    with pytest.raises(InputError, match="cut short or damaged"):
        look(saved(tmp_path, whole[:-12]))


@pytest.mark.parametrize("text", ["name: heater\ndata: {path: logs}\n", '{"name": "x"}', CLEAN])
def test_ascii_is_utf_8(text):
    assert encoding_of(text.encode()) == "utf-8"


def test_keep_does_not_miss_its_text_in_a_file_of_two_encodings(tmp_path):
    lines = "obs,action,reward,mode\n1,.5,1,Störung\n2,.5,1,ok\n3,.5,1,ok\n"
    path = saved(tmp_path, lines.encode() + "4,.5,1,Störung\n".encode("cp1252"))
    with pytest.raises(InputError, match="partly UTF-8"):
        look(path, keep="mode != 'Störung'")
    assert read(saved(tmp_path, lines), keep="mode != 'Störung'").pairs == [(2, 3)]
