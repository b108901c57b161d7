"""What the service logs, and what ingest learns from it."""

import csv
import json
import os
import resource
import shutil
from datetime import UTC
from types import SimpleNamespace

import httpx
import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe
from support.service import ROWS, heater, until

from rlpipe.data.dataset import Dataset

LATER = ROWS + 100


def drive(client, steps, *, start=LATER, unit="a", shadow=False, ignoring=False, lost=()):
    """The rows of a plant that follows the answers, or its PID. `lost` steps have no `temp`."""
    plant, pid, rows = heater.Plant(start), heater.PID(), []
    for number in range(steps):
        readings = plant.readings()
        time = (heater.START + (start + number) * heater.PERIOD).replace(tzinfo=UTC)
        sent = readings | ({"temp": None} if number in lost else {})
        body, own = {"unit": unit, "readings": sent, "time": time.isoformat()}, pid(readings)
        answer = client.post("/step", json=body | ({"applied": own} if shadow else {})).json()
        action = own if shadow or ignoring else answer["action"]
        plant.step(action)
        rows.append(readings | action)
    return pd.DataFrame(rows)


def learned(site, *overrides):
    """The dataset's readings and action, as a table, and the summary."""
    summary = rlpipe("ingest", site.file, "--json", *overrides).json
    dataset = Dataset(site.folder / summary["path"])
    columns = np.r_[dataset.layout.observation, dataset.layout.action]
    return pd.DataFrame(dataset.table[:, columns], columns=list(heater.Plant().readings())), summary


@pytest.mark.parametrize("how", [{}, {"shadow": True}, {"ignoring": True}])
def test_ingest_learns_what_was_applied(site, hosted, how):
    site.promote("first")
    with hosted() as client:
        truth = drive(client, 30, **how)
    table, summary = learned(site, "--set=data.path=service")
    assert len(table) >= 27
    assert table.to_numpy() == pytest.approx(truth[1 : len(table) + 1].to_numpy(), abs=1e-4)
    assert (summary["period"], summary["episodes"]) == (60, 1)


def test_units_files_and_lost_readings_make_the_right_episodes(site, hosted):
    site.promote("first")
    site.change(service={"new_file_after": "1ms"})
    with hosted() as client:
        until(
            lambda: (
                client.post("/step", json={"readings": {"power": 50}}) and len(site.logged()) > 0
            )
        )
        drive(client, 100, lost=[40])
        drive(client, 20, unit="=1+1")
    files = sorted(site.folder.glob("service/heater/*"))
    assert len(files) > 1
    with files[-1].open("a") as file:
        file.write("2025-03-04T00:00:00.000+00:00,a,e1")  # As a power cut leaves it.
    cells = [cell for row in csv.reader(files[-1].read_text().splitlines()) for cell in row]
    assert "'=1+1" in cells
    _, summary = learned(site, "--set=data.path=service")
    assert (summary["episodes"], summary["transitions"]) == (3, 38 + 57 + 18)


def test_the_export_is_read_its_own_way_and_no_time_is_learned_twice(site, hosted):
    site.promote("first")
    with hosted() as client:
        drive(client, 50, start=ROWS - 20)
    with hosted() as client:
        drive(client, 20, start=ROWS + 5, shadow=True)
    export = pd.read_csv(site.folder / "heater.csv", parse_dates=["timestamp"])
    style = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y %H:%M", "index": False}
    export.rename(columns={"timestamp": "Zeit"}).to_csv(site.folder / "heater.csv", **style)
    how = ["data.decimal=','", "data.time_format='%d/%m/%Y %H:%M'", "data.columns.time=Zeit"]
    _, summary = learned(site, *(f"--set={each}" for each in how))
    assert summary["transitions"] == (ROWS - 2) + 29
    assert summary["dropped"]["at a time that another log covers"] == 40


def test_the_columns_that_the_reward_and_keep_read_are_logged(site, hosted):
    site.promote("first")
    keep = "pump == 'running' and quality == 'good'"
    site.change(data={"reward": "-fuel_flow", "keep": keep, "grid": "1min", "path": "service"})
    with hosted() as client:
        for number in range(10):
            further = {"Fuel Flow": number, "pump": "OFF" if number == 4 else "Running"}
            client.post("/step", json={"readings": heater.Plant().readings() | further})
    dataset = Dataset(site.folder / learned(site)[1]["path"])
    assert dataset.table[:, dataset.layout.reward].tolist() == [0, -1, -2, -5, -6, -7, -8]


def test_a_caller_can_send_rewards_and_ends(site, hosted):
    site.promote("plain")
    site.change(data={"reward": None, "path": "service"}, limits={"power": {"max": 100}})
    with hosted() as client:
        for number in range(8):
            told = {"last_reward": -number} if number % 4 else {}
            body = {"readings": [50 + number, 60, 20], "terminated": number == 3}
            assert client.post("/step", json=body | told).status_code == 200
    dataset = Dataset(site.folder / learned(site)[1]["path"])
    rows = dataset.table[np.argsort(dataset.table[:, 0])]
    assert rows[:, dataset.layout.reward].tolist() == [-1, -2, -3, -5, -6, -7]
    assert rows[:, dataset.layout.terminated].tolist() == [0, 0, 1, 0, 0, 0]


def test_old_files_are_compressed_and_still_read_and_a_full_disk_is_foreseen(
    site, hosted, monkeypatch, caplog
):
    site.promote("first")
    with hosted() as client:
        drive(client, 30)
    (file,) = site.folder.glob("service/heater/*")
    before, size = learned(site)[0], file.stat().st_size
    os.utime(file, (10**9, 10**9))
    site.change(service={"new_file_after": "20ms"})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with hosted() as client:
        (packed,) = until(lambda: list(site.folder.glob("service/heater/*.gz")))
        assert (file.exists(), packed.stat().st_mtime) == (False, 10**9)
        assert packed.stat().st_size < size / 2
        assert learned(site)[0].equals(before)
        assert "28 steps" in rlpipe("review", site.file).out
        drive(client, 1)
        until(lambda: "is full in 0.0 days" in caplog.text)


def test_rows_that_wait_are_shown_and_their_loss_is_a_failure(site):
    site.promote("first")
    (site.folder / "service").write_text("a file, where the folder should be")
    with site.host() as host, httpx.Client(trust_env=False) as client:
        client.base_url = f"http://{host.address}"
        drive(client, 10)
        assert "rlpipe_log_rows_waiting 10.0" in client.get("/metrics").text
        host.terminate()
        assert (json.loads(host.communicate(timeout=60)[0])["lost"], host.returncode) == (10, 1)


def test_a_full_disk_stops_no_step_and_a_kill_loses_none(site):
    site.promote("first")
    with site.host() as host, httpx.Client(trust_env=False) as client:
        client.base_url = f"http://{host.address}"
        drive(client, 10)
        until(lambda: len(site.logged()) == 10)
        assert learned(site)[1]["transitions"] == ROWS - 2  # The open file is left for later.

        size = next(site.folder.glob("service/heater/*")).stat().st_size
        resource.prlimit(host.pid, resource.RLIMIT_FSIZE, (size + 50, resource.RLIM_INFINITY))
        drive(client, 20, unit="b")
        until(lambda: "Control goes on" in host.said())
        assert len(drive(client, 20, unit="c")) == 20
        resource.prlimit(host.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        until(lambda: "rlpipe_log_rows_total 50.0" in client.get("/metrics").text)
        host.kill()
        host.wait()
    assert list(site.logged()["service.step"]) == [*range(10), *range(20), *range(20)]
    assert learned(site)[1]["transitions"] == (ROWS - 2) + 8 + 18 + 18
