import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.logs import look, read, said, write_csv

from rlpipe import save_log
from rlpipe.errors import InputError

HEADER = "episode,step,obs,action,reward"
PAIRS = [(0, 1), (1, 2), (100, 101), (101, 102)]


def rows(episodes=(0, 1), steps=range(3), offset=0):
    return [f"{e},{s},{100 * (e + offset) + s},0.5,1" for e in episodes for s in steps]


def without_step(lines):
    return [",".join(cells[:1] + cells[2:]) for cells in (line.split(",") for line in lines)]


@given(st.lists(st.integers(2, 6), min_size=1, max_size=5), st.integers(1, 3), st.randoms())
def test_rows_in_any_order_and_any_files_give_the_same_episodes(
    tmp_path_factory, lengths, files, shuffler
):
    folder = tmp_path_factory.mktemp("logs")
    lines = [line for e, length in enumerate(lengths) for line in rows([e], range(length))]
    shuffler.shuffle(lines)
    for number in range(min(files, len(lines))):
        write_csv(folder / f"{number}.csv", HEADER, *lines[number::files])
    found = read(folder)
    expected = [100 * e + s for e, length in enumerate(lengths) for s in range(length - 1)]
    assert sorted(found.pairs) == [(seen, seen + 1) for seen in expected]
    assert found.summary.episodes == len(lengths)


@pytest.mark.parametrize("stepped", [True, False])
def test_ids_that_start_again_in_each_file_are_different_episodes(tmp_path, stepped):
    for number in range(2):
        lines = [HEADER, *rows([0], offset=number)]
        write_csv(tmp_path / f"{number}.csv", *(lines if stepped else without_step(lines)))
    assert read(tmp_path / "*.csv").pairs == PAIRS


def test_an_id_that_is_used_again_starts_a_new_episode(tmp_path):
    found = read(write_csv(tmp_path / "log.csv", HEADER, *rows([0]), *rows([0], offset=1)))
    assert found.pairs == PAIRS
    assert "line 5" in found.said("restarts")


def test_interleaved_episodes_without_steps_keep_the_files_order(tmp_path):
    lines = without_step([HEADER, *sorted(rows(), key=lambda line: line.split(",")[1])])
    assert read(write_csv(tmp_path / "log.csv", *lines)).pairs == PAIRS


def test_a_step_counter_alone_marks_episodes(tmp_path):
    lines = [line.split(",", 1)[1] for line in [HEADER, *rows()]]
    assert read(write_csv(tmp_path / "log.csv", *lines)).pairs == PAIRS


def test_a_missing_step_cuts_the_episode(tmp_path):
    found = read(write_csv(tmp_path / "log.csv", HEADER, *rows([0], [0, 1, 2, 4, 5, 6])))
    assert found.pairs == [(0, 1), (1, 2), (4, 5), (5, 6)]
    assert "line 4" in found.said("gaps")


def test_rows_that_cannot_be_told_apart_are_refused(tmp_path):
    lines = rows([0], range(9)) + rows([0], range(9), offset=1)
    random.Random(0).shuffle(lines)
    with pytest.raises(InputError, match=r"same 'step' as log\.csv, line"):
        look(write_csv(tmp_path / "log.csv", HEADER, *lines))


def test_a_row_without_an_episode_is_bad(tmp_path):
    path = write_csv(tmp_path / "log.csv", HEADER, *rows([0]), ",3,3,0.5,1", *rows([1]))
    with pytest.raises(InputError, match="line 5, column 'episode'"):
        read(path)
    assert read(path, bad_rows="drop_rows").pairs == PAIRS


def test_a_closing_row_supplies_the_final_observation(tmp_path):
    lines = ["0,0,0,0.5,1,no", "0,1,1,0.5,1,no", "0,,2,,,yes"]
    found = read(write_csv(tmp_path / "log.csv", HEADER + ",terminated", *lines))
    assert (found.pairs, found["terminated"].tolist()) == (PAIRS[:2], [0, 1])


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("obs_10,obs_2,next_obs_2,next_obs_10", "{b},{a},{c},{d}"),
        ("Observation[0],Observation[1],NextObservation[0],NextObservation[1]", "{a},{b},{c},{d}"),
        ("state_x,state_v,state_v_next,state_x_next", "{a},{b},{d},{c}"),
        ("state,new_state", '"[{a}, {b}]",[{c}. {d}.]'),
        ("obs,next_obs", '"array([{a}., {b}.], dtype=float32)","({c}, {d})"'),
        ("obs,next_obs", "\"{{'x': {a}, 'v': {b}}}\",\"{{'v': {d}, 'x': {c}}}\""),
    ],
)
def test_vectors_however_they_are_written(tmp_path, header, line):
    lines = [line.format(a=n, b=-n, c=n + 1, d=-n - 1) + ",0.5,0.9,1" for n in (1, 2)]
    found = read(write_csv(tmp_path / "log.csv", header + ",action,action_prob,reward", *lines))
    assert found["observation"].tolist() == [[1, -1], [2, -2]]
    assert found["next_observation"].tolist() == [[2, -2], [3, -3]]
    assert found["action"].tolist() == [0.5, 0.5]


def test_a_list_of_another_length_is_a_bad_row(tmp_path):
    steps = [{"obs": seen, "action": 0.5, "reward": 1} for seen in ([1, 2], [3], [5, 6])]
    summary = look(write_csv(tmp_path / "log.jsonl", *map(json.dumps, steps)))
    assert "line 2, column 'obs': there are 1 values" in said(summary, "lengths-disagree")
    assert "line 2" in said(summary, "bad-rows")


def test_columns_are_mapped_by_name_or_glob_in_any_file_order(tmp_path):
    write_csv(tmp_path / "a.csv", "Temp In,Temp Out,v1,v2,profit", "1,2,.1,.2,5", "3,4,.1,.2,6")
    write_csv(tmp_path / "b.csv", "profit,V2,V1,temp out,temp in", "7,.4,.3,6,5", "8,.4,.3,8,7")
    columns = {"observation": "temp*", "action": ["v1", "v2"], "reward": "PROFIT"}
    found = read(tmp_path / "*.csv", columns=columns)
    assert found["observation"].tolist() == [[1, 2], [5, 6]]
    assert found["action"][1].tolist() == pytest.approx([0.3, 0.4])
    assert found.dataset.spaces.observation.names == ("Temp In", "Temp Out")
    with pytest.raises(InputError, match="Did you mean 'profit'"):
        look(tmp_path / "a.csv", columns=columns | {"reward": "proffit"})


def test_a_guess_between_columns_is_shown(tmp_path):
    path = write_csv(tmp_path / "log.csv", "obs,state,action,reward", "1,5,.5,1", "2,6,.5,1")
    assert "'state' could be meant" in said(look(path), "column-guess")
    assert read(path, columns={"observation": "state"}).pairs == [(5, 6)]


def test_words_in_a_column_of_numbers(tmp_path):
    path = write_csv(tmp_path / "log.csv", HEADER, "", "0,0,Bad Input,.5,1", *rows([1]))
    assert "line 3, column 'obs': 'Bad Input'" in said(look(path), "not-a-number")
    write_csv(path, "obs,action,reward", "1,left,1", "2,right,1")
    with pytest.raises(InputError, match="column 'action' holds text"):
        look(path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("date", ["2025-01-01"] * 6),
        ("iteration", [7] * 6),
        ("timestamp", [1.7e9, 1.7e9, 1.7e9 + 1, 1.7e9 + 1, 1.7e9 + 2, 1.7e9 + 2]),
        ("time", [0, 0.011, 0.052, 0.3, 0.314, 0.323]),
    ],
)
def test_a_coarse_or_unsteady_clock_does_not_break_marked_episodes(tmp_path, name, values):
    lines = zip(without_step([HEADER, *rows()]), [name, *values], strict=True)
    found = read(write_csv(tmp_path / "log.csv", *(f"{line},{value}" for line, value in lines)))
    assert found.pairs == PAIRS


def test_columns_that_pandas_numbered(tmp_path):
    path = write_csv(tmp_path / "log.csv", ",0,1,2,action,reward", "0,1,2,3,.5,1", "1,4,5,6,.5,1")
    assert read(path, columns={"observation": [2, 0]})["observation"].tolist() == [[3, 1]]


def test_actions_keep_their_places_in_tables_with_other_columns(tmp_path):
    write_csv(tmp_path / "a.csv", "obs,act_fan,act_pump,reward", "1,1.5,2.5,0", "2,1.5,2.5,0")
    write_csv(tmp_path / "b.csv", "obs,act_pump,act_fan,reward,terminated", "3,2.5,1.5,0,1")
    assert read(tmp_path / "*.csv")["action"].tolist() == [[1.5, 2.5], [1.5, 2.5]]


def test_an_episode_goes_on_in_a_file_of_another_format(tmp_path):
    write_csv(tmp_path / "a.csv", HEADER, *rows([0], [0, 1]))
    steps = {"episode": [0, 0], "step": [2, 3], "obs": [2, 3], "action": [0.5, 0.5]}
    save_log(tmp_path / "b.parquet", steps | {"reward": [1, float("nan")]})
    found = read(tmp_path / "*.*", bad_rows="drop_rows")
    assert found.pairs == [(0, 1), (1, 2), (2, 3)]
    assert "b.parquet, row 1, column 'reward'" in found.said("bad-rows")
