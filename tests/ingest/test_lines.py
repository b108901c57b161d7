"""Every line of a text table is a transition, or is counted under a reason."""

import gzip
import json
import random

import pytest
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

HEADER = "timestamp,temp,valve"
LENIENT = PLANT | {"bad_rows": "drop_rows"}


@pytest.mark.parametrize("notes", [{10: '"check pipe'}, {10: '"', 55: '"'}, {98: '"a', 99: 'b"'}])
def test_a_stray_quotation_mark_in_a_note_loses_no_row(tmp_path, notes):
    lines = [f"{line},{notes.get(n, '')}" for n, line in enumerate(quarter_hours(range(100)))]
    found = read(write_csv(tmp_path / "log.csv", HEADER + ",note", *lines), **PLANT)
    assert found.pairs == successive(range(100))
    assert f"line {min(notes) + 2} opens a quotation mark" in found.said("stray-quote")


def test_cells_of_several_lines_are_still_read(tmp_path):
    lines = [f'"[{n}. 1.\n 2. 3.]",.5,1,"valve 3, 4\nchanged"' for n in range(3)]
    found = read(write_csv(tmp_path / "log.csv", 'obs,action,reward,"a\nnote"', *lines))
    assert found["next_observation"].tolist() == [[1, 1, 2, 3], [2, 1, 2, 3]]
    assert lines_counted(found.summary) == 11


@pytest.mark.parametrize(
    "line",
    [
        "2024-06-01 02:30:00,1",
        "2024-06-01 02:30:00,1.2024-06-01 02:45:00,11,0.5",
        '2024-06-01 02:30:00,"10,0.5',
        "2024-06-01 02:30:00,1\0\0\0\0",
        "\0" * 300 + "0:00,10,0.5",
        "\0" * 300,
        "x" * 200_000,
    ],
    ids=["cut", "two in one", "quotation mark", "then NULs", "after NULs", "NULs", "very long"],
)
@pytest.mark.parametrize("time", [None, []], ids=["timed", "untimed"])
def test_a_damaged_line_is_a_bad_row(tmp_path, line, time):
    lines = quarter_hours(range(20))
    path = write_csv(tmp_path / "log.csv", HEADER, *lines[:10], line, *lines[11:])
    columns = {"columns": PLANT["columns"] | {"time": time}}
    with pytest.raises(InputError, match="line 12"):
        read(path, **PLANT | columns)
    found = read(path, **LENIENT | columns)
    assert found.pairs == successive(range(10), range(11, 20))
    assert lines_counted(found.summary) == 21


def test_a_whole_row_after_nul_bytes_is_read(tmp_path):
    lines = quarter_hours([*range(5), *range(9, 14)])
    lines[5] = "\0" * 512 + lines[5]
    found = read(write_csv(tmp_path / "log.csv", HEADER, *lines), **PLANT)
    assert found.pairs == successive(range(5), range(9, 14))


def test_a_row_that_is_commented_out_cuts_the_episode(tmp_path):
    lines = ["1,.5,1", "2,.5,1", "#3,.5,1", "4,.5,1", "# checked", "5,.5,1"]
    assert read(write_csv(tmp_path / "a.csv", "obs,action,reward", *lines)).pairs == [
        (1, 2),
        (4, 5),
    ]


def test_held_values_do_not_fill_in_a_damaged_line_of_json(tmp_path):
    lines = [json.dumps({"temp": n, "valve": 0.5}) for n in range(5)]
    path = write_csv(tmp_path / "log.jsonl", *lines[:2], '{"temp": 2, "val', "", *lines[3:])
    found = read(path, **LENIENT, hold="*")
    assert (found.pairs, lines_counted(found.summary)) == ([(0, 1), (3, 4)], 6)


def test_joined_exports_may_repeat_their_title_and_reorder_their_columns(tmp_path):
    later = [",".join(line.split(",")[::-1]) for line in quarter_hours(range(4, 8))]
    lines = ["Export", HEADER, *quarter_hours(range(4)), "Export", "valve,temp,timestamp", *later]
    found = read(write_csv(tmp_path / "log.csv", *lines), **PLANT)
    assert (found.pairs, lines_counted(found.summary)) == (successive(range(8)), 12)


@pytest.mark.parametrize(
    ("header", "line"),
    [
        (HEADER, "{n},{time},{n},0.5"),
        ("temp,valve", '"{n}",{n},0.5'),
        ("temp,valve", "{time},{n},0.5"),
        (HEADER, "{time},{n},0.5,OK"),
        (HEADER, "{time},{n},0.5,17.5,3,x"),
        ("step,temp,valve", "{n},{n}.0,0.5,7.5"),
        (HEADER, "{time},{n},0.5,"),
        (HEADER + ",note,more", "{time},{n},0.5"),
        (HEADER, "{time},000,{n},0.5"),
        (HEADER.replace(",", " "), "{time} {n} 0.5"),
        ("extra,temp,valve", "[1, 2, 3],{n},0.5"),
    ],
)
def test_what_all_rows_share_is_a_layout(tmp_path, header, line):
    lines = [line.format(n=n, time=f"2024-06-01 00:0{n}:00") for n in range(6)]
    found = read(write_csv(tmp_path / "log.csv", header, *lines), **PLANT)
    assert (found.pairs, set(found["action"])) == (successive(range(6)), {0.5})


def test_decimal_commas_between_commas_are_refused(tmp_path):
    lines = [f"2024-06-01 00:0{n},2{n},5,0,5" for n in range(6)]
    with pytest.raises(InputError, match="each row has 5 cells, but the header has 3"):
        look(write_csv(tmp_path / "log.csv", HEADER, *lines), **LENIENT)


def test_a_complete_last_row_of_totals_is_no_episode(tmp_path):
    lines = ["episode,obs,action,reward", "a,1,.5,1", "a,2,.5,1", "Total,3,1,2"]
    summary = look(write_csv(tmp_path / "log.csv", *lines))
    assert (summary.episodes, summary.passed_over["totals"]) == (1, 1)


def test_a_header_may_be_longer_than_the_sample(tmp_path):
    others = [f"a sensor with a long name {n}" for n in range(10_000)]
    lines = [line + ",0" * len(others) for line in quarter_hours(range(3))]
    path = write_csv(tmp_path / "log.csv", ",".join([HEADER, *others]), *lines)
    assert read(path, **PLANT).pairs == successive(range(3))


@pytest.mark.parametrize("start", ["obs,action\n1,.5\n2,.5\n", '{"obs": 1, "action": 0.5}\n'])
def test_a_compressed_flood_of_blank_lines_is_refused_early(tmp_path, monkeypatch, start):
    monkeypatch.setattr("rlpipe.ingest.decoded.MOST_ASIDE", 1000)
    (path := tmp_path / "log").write_bytes(
        gzip.compress(start.encode()) + 8000 * gzip.compress(b"\n" * 10**6)
    )
    with pytest.raises(InputError, match="lines that are no rows"):
        look(path)


def damaged(line, following, chance):
    """One of the things that happen to a line, and whether its row survives."""
    cut = chance.randrange(1, line.rindex(","))
    return chance.choice(
        [
            (line[:cut], False),
            # Two lines that meet within a first cell of digits would make a flawless row.
            (line[: max(cut, line.index(",") + 1)] + following, False),
            (line[:cut] + "\0" * 64, False),
            (line[:cut] + '"' + line[cut:], None),
            ('"' + line, None),
            (line.replace(",", ',"', 1), False),
            (line.replace(",", ",,", 1), None),
            (line + '"', True),
            (line[: line.rindex(",")] + ',"', True),
            ("\n" + line, True),
            ("# a remark\n" + line, True),
            (line + "\n" + line, None),
            ("Connection lost", False),
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_damage_never_loses_a_line_or_joins_two_strangers(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    if seed % 2:  # So that damage falls on the edges of what is read at once.
        monkeypatch.setattr("rlpipe.ingest.readers.delimited.TEXT_AT_ONCE", chance.randint(1, 400))
        monkeypatch.setattr("rlpipe.ingest.readers.delimited.TEXT_PER_COLUMN", 1)
        monkeypatch.setattr("rlpipe.ingest.readers.splitting.SHORTEST", 0)
        monkeypatch.setattr("rlpipe.ingest.tables.body.FEWEST_ROWS", 2)
        monkeypatch.setattr("rlpipe.ingest.tables.body.BATCH_CELLS", 1)
    timed = chance.random() < 0.5
    lines = [f"{line},ok" for line in quarter_hours(range(100, 160))]
    lines = lines if timed else [line.split(",", 1)[1] for line in lines]
    spoilt = set()
    for place in chance.sample(range(1, 58), chance.randint(1, 4)):
        text, survives = damaged(lines[place], lines[place + 1], chance)
        if timed or text.count(lines[place]) < 2:
            lines[place] = text
            spoilt |= set() if survives else {100 + place}
    text = "\n".join([(HEADER if timed else "temp,valve") + ",note", *lines]) + "\n"
    (tmp_path / "log.csv").write_bytes(text.replace("\n", chance.choice(["\n", "\r\n"])).encode())
    found = read(tmp_path / "log.csv", **LENIENT)
    assert lines_counted(found.summary) == text.count("\n")
    intact = {(n, n + 1) for n in range(100, 159) if not spoilt & {n, n + 1}}
    assert intact <= set(found.pairs) <= set(successive(range(100, 160)))
    assert (found["action"] == found["observation"] % 7 + 0.25).all()
    assert (
        not spoilt or found.said("bad-rows") or found.said("short-line") or len(found.pairs) == 59
    )


def test_words_that_a_controller_padded_with_nuls_are_no_damage(tmp_path):
    lines = [line + ",AUTO\0\0\0\0" for line in quarter_hours(range(5))]
    path = write_csv(tmp_path / "log.csv", HEADER + ",mode", *lines)
    assert read(path, **PLANT, keep="mode == 'AUTO'").pairs == successive(range(5))
