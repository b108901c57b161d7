"""The columns that ingest works out: coming values, and the clock."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from support.cli import rlpipe

from rlpipe.config.load import load_pipeline
from rlpipe.data.dataset import Dataset
from rlpipe.data.rolling import new_transitions
from rlpipe.plant.log import PlantLog, latest_rows
from rlpipe.plant.roles import Roles, find_roles
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.validation.own_controller import OwnController

CLOCK = ["clock.sin", "clock.cos", "clock.weekend"]
ZONE = "Europe/Berlin"


def office(days=21, daily=True):
    """An hourly log in local time. The clocks go forward on its fourteenth day."""
    random = np.random.default_rng(0)
    times = pd.date_range("2025-03-17", periods=24 * days, freq="h", tz=ZONE)
    working = (times.day_of_week < 5) & (times.hour >= 8) & (times.hour < 18)
    wandering = pd.Series(random.normal(size=len(times))).ewm(alpha=0.05).mean()
    table = pd.DataFrame({"time": times, "price": (working if daily else wandering) + 1.0})
    table["temp_sp"] = random.integers(20, 24, len(times) // 12).repeat(12)
    table["cooling"] = random.random(len(times))
    table["temp"] = table.temp_sp + random.normal(0, 0.1, len(times))
    return table


def pipeline(folder, table, naive=False, top=None, **data):
    folder.mkdir(exist_ok=True)
    if naive:
        table = table.assign(time=table.time.dt.tz_localize(None))
    table.to_csv(folder / "log.csv", index=False)
    columns = {"observation": ["temp", "temp_sp", "price"], "action": ["cooling"]}
    own = {"path": "log.csv", "columns": columns | {"exogenous": ["price"]}}
    own |= {"reward": "-price * cooling - abs(next(temp) - temp_sp)"}
    document = {"name": "office", "data": own | data} | (top or {})
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document))
    return folder / "pipeline.yaml"


def ingested(file):
    return Dataset(Path(rlpipe("ingest", file, "--json").json["path"]))


def seen(dataset, side="observation"):
    values = dataset.table[:, getattr(dataset.layout, side)]
    return pd.DataFrame(values, columns=dataset.spaces.observation.names)


def test_coming_values_reach_over_a_cut_and_never_over_a_gap(tmp_path):
    table = office(4).assign(price=np.arange(96.0)).drop(range(50, 53))
    dataset = ingested(pipeline(tmp_path, table, known_ahead={"price": "12h"}, episode_length=7))
    spans = {"1h": (1, 1), "2h-3h": (2, 3), "4h-5h": (4, 5), "6h-8h": (6, 8), "9h-12h": (9, 12)}
    for side in ("observation", "next_observation"):
        rows = seen(dataset, side)
        assert list(rows)[3:] == [f"ahead.price {name}" for name in spans]
        now = rows.price.to_numpy()[:, None]
        for name, (first, last) in spans.items():
            coming = np.minimum(now + np.arange(first, last + 1), np.where(now < 50, 49, 95))
            np.testing.assert_allclose(rows[f"ahead.price {name}"], coming.mean(1), rtol=1e-6)
    assert (PlantLog(dataset, latest_rows(dataset)).age == 0).sum() == 2


def test_they_are_for_the_policy_alone(tmp_path):
    file = pipeline(tmp_path, office(50), known_ahead={"temp_sp": 24, "price": "6h"})
    dataset, data = ingested(file), load_pipeline(file).data
    roles = find_roles(data, dataset)
    assert roles == Roles(loads=[2], setpoints=[1], pairs=[{"reading": 0, "setpoint": 1}])
    log = PlantLog(dataset, latest_rows(dataset), roles)
    assert (log.predicted, log.seen) == ([0], [0, 2, log.readings])
    shown = rlpipe("inspect", file, "--json").json["roles"]
    assert "policy alone" in shown["ahead.temp_sp 18h-24h"]
    assert rlpipe("convert", file, "--out", tmp_path / "out.csv").status == 0
    assert "ahead" not in (tmp_path / "out.csv").read_text()


def test_a_users_function_gets_the_logs_columns_and_the_others_by_name(tmp_path):
    dataset = ingested(pipeline(tmp_path, office(4), known_ahead={"price": 1}))
    given = []

    def act(observation):
        given.append((*observation, observation["ahead.price 1h"]))
        return 0.5

    OwnController("act", act, dataset.spaces).try_on(np.float32([1, 2, 3, 4]))
    assert given == [(1, 2, 3, 4)]


def test_a_policy_fits_its_learned_environment_and_no_other_horizon(tmp_path):
    short, long = (
        ingested(pipeline(tmp_path, office(4), known_ahead={"price": steps})).spaces
        for steps in (12, 13)
    )
    bare = Spaces(observation=ObservationSpec.vector(short.observation.size), action=short.action)
    assert short.mismatch(bare, "one", "the other") is None
    assert "12 coming steps of price in one" in short.mismatch(long, "one", "the other")


def test_a_longer_log_has_only_its_new_rows_as_new(tmp_path):
    table, ahead = office(5, daily=False), {"price": "12h"}
    old, new = (
        ingested(pipeline(tmp_path / str(rows), table[:rows], known_ahead=ahead))
        for rows in (100, 103)
    )
    assert new_transitions(new, old) == 3


UNTIMED = {"columns": {"observation": ["temp", "temp_sp", "price"], "action": ["cooling"]}}
UNTIMED["columns"] |= {"time": [], "exogenous": ["price"]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"known_ahead": {"prize": "6h"}}, "Did you mean 'price'"),
        ({"known_ahead": {"temp": "6h"}}, "temp is a reading, which the actions may move"),
        ({"known_ahead": {"price": "soon"}}, "duration"),
        ({"known_ahead": {"price": "30d"}}, "longer than the log"),
        ({"known_ahead": {"price": "6h"}, **UNTIMED}, "Give a number of steps"),
        ({"known_ahead": {"price": 6}, "top": {"env": "Pendulum-v1"}}, "cannot go with `env`"),
        ({"clock": True, "naive": True}, "give data.timezone"),
        ({"clock": True, **UNTIMED}, "no dates"),
    ],
)
def test_what_cannot_be_known_is_refused(tmp_path, settings, message):
    outcome = rlpipe("inspect", pipeline(tmp_path, office(4), **settings))
    assert outcome.status == 2
    assert message in " ".join(outcome.err.split())


def test_the_clock_is_the_one_on_the_wall(tmp_path):
    table = office()
    dataset = ingested(pipeline(tmp_path, table, naive=True, timezone=ZONE))
    for side, times in (("observation", table.time[:-1]), ("next_observation", table.time[1:])):
        angle = 2 * np.pi * times.dt.hour / 24
        expected = np.column_stack([np.sin(angle), np.cos(angle), times.dt.day_of_week >= 5])
        np.testing.assert_allclose(seen(dataset, side)[CLOCK], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("log", "settings", "shown", "warned"),
    [
        ({}, {}, True, False),
        ({}, {"naive": True}, False, True),
        ({}, {"clock": False}, False, False),
        ({}, {"top": {"simulator": None}}, False, False),
        ({"days": 10}, {}, False, False),
        ({"daily": False}, {}, False, False),
        ({"daily": False}, {"clock": True}, True, False),
    ],
)
def test_the_clock_is_shown_where_it_matters_and_is_known(tmp_path, log, settings, shown, warned):
    summary = rlpipe("ingest", pipeline(tmp_path, office(**log), **settings), "--json").json
    assert summary["observation_size"] == 3 + 3 * shown
    warnings = [each["message"] for each in summary["findings"] if each["level"] == "warning"]
    assert any("data.timezone" in each for each in warnings) == warned
