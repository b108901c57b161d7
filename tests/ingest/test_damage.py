"""Whatever happens to a file, it is read into finite numbers or refused with a message."""

import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.logs import read, steps, write_csv, write_hdf5

from rlpipe.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
EXAMPLES = settings(max_examples=80)
NAMES = ["episode", "step", "timestamp", "obs", "action", "reward", "done", "next_obs"]
ODD = [
    None,
    "",
    "x",
    -1,
    0,
    2,
    1e300,
    10**30,
    True,
    [],
    [1, 2],
    [[1], 2],
    {},
    {"a": 1},
    "[1",
    "1,5",
]
ODD += ["2025-01-01", "1/2/2025", "12:00", float("nan"), float("inf")]
OPTIONS = st.fixed_dictionaries(
    {"bad_rows": st.sampled_from(["error", "drop_rows", "drop_episodes"])},
    optional={
        "reward": st.sampled_from(["next(obs)", "obs - prev(obs)"]),
        "terminal": st.just("next(obs) > 1"),
        "grid": st.just(60),
        "hold": st.sampled_from(["action", "*"]),
        "max_gap": st.just(120),
        "episode_length": st.just(2),
        "window": st.sampled_from([{"days": 1}, {"episodes": 1}]),
    },
)


def read_or_refuse(path, **data):
    try:
        found = read(path, max_gigabytes=0.01, **data)
    except InputError:
        return
    assert np.isfinite(found.dataset.table).all()
    assert found.dataset.episodes["length"].sum() == found.summary.transitions


@EXAMPLES
@given(
    st.booleans(),
    st.sets(st.sampled_from(["episode", "step", "timestamp", "done", "next_obs"])),
    st.lists(
        st.tuples(st.sets(st.integers(0, 7)), st.sampled_from(NAMES), st.sampled_from(ODD)),
        max_size=2,
    ),
    OPTIONS,
)
@example(True, {"step"}, [({1, 7}, "timestamp", -1)], {})
@example(False, {"step"}, [({0, 2, 3, 4, 5, 6, 7}, "timestamp", -1)], {})
@example(True, {"done", "next_obs"}, [({3}, "action", None), ({3}, "timestamp", "")], {"grid": 60})
def test_tables_with_odd_cells(tmp_path_factory, as_json, absent, changes, data):
    rows = []
    for n in range(8):
        values = [n // 4, n % 4, f"2025-01-01 00:0{n}", n, n / 9, 1, n % 4 == 3, n + 1]
        rows.append(dict(zip(NAMES, values, strict=True)))
    for places, name, value in changes:
        for place in places:
            rows[place][name] = value
    rows = [{name: row[name] for name in NAMES if name not in absent} for row in rows]
    cells = [rows[0], *(row.values() for row in rows)]
    lines = map(json.dumps, rows) if as_json else ("\t".join(map(str, row)) for row in cells)
    read_or_refuse(write_csv(tmp_path_factory.mktemp("log") / "log", *lines), **data)


@EXAMPLES
@given(
    st.sampled_from([{}, {"discrete_action": False}, {"discrete_action": True, "version": "1.0"}]),
    st.sampled_from([*steps(), "next_observations", "episode_terminals", "episode", "action_mask"]),
    st.sampled_from([(), (0,), (5,), (6,), (6, 0), (6, 1), (6, 2), (6, 2, 2)]),
    st.sampled_from([0, 1, -3, 0.5, np.nan, np.inf, b"x", 1j]),
    st.sampled_from(["error", "drop_rows"]),
)
@example({"discrete_action": False}, "episode_terminals", (6, 2), 1, "error")
@example({}, "actions", (6, 0), 1, "error")
def test_arrays_of_odd_shapes_and_types(tmp_path_factory, marks, name, shape, value, bad_rows):
    arrays = steps() | marks | {name: np.full(shape, value)}
    read_or_refuse(write_hdf5(tmp_path_factory.mktemp("log") / "log", **arrays), bad_rows=bad_rows)
