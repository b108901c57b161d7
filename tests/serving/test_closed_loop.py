"""The loop of datasets/closed_loop.py by approval, with a stopped server and a killed connector."""

from statistics import fmean

import pandas as pd
import pytest
from support.cli import rlpipe
from support.judge import brief_judge
from support.service import closed_loop, heater, heater_plc, until
from support.warm import warm  # noqa: F401

ROWS = 15_000
SMALL = [
    "history=12",
    "gate.margins={gain: 1, delay: 1}",
    "simulator={lags: 12, members: 2, judges: 3, steps: 50}",
    "finetune={steps: 25, horizon: 48, batch_size: 32}",
]


@pytest.mark.usefixtures("warm")
@brief_judge()
def test_from_a_pids_log_to_a_retraining_on_the_services_own(tmp_path):
    with heater_plc.Plc(closed_loop.PLANT_SEED, heater.START + ROWS * heater.PERIOD) as plc:
        loop = closed_loop.Loop(tmp_path, plc, ROWS, SMALL)

        def command(name, *options):
            return rlpipe(*loop.command(name, *options)[3:], "--json").json

        def logged():
            files = tmp_path.glob("service/heater/*.csv")
            return pd.concat(map(pd.read_csv, files)).set_index("service.time").sort_index()

        def in_control(minutes):
            steps, pids_cost = loop.operate(minutes)
            costs.append((fmean(step.cost for step in steps), pids_cost))
            return {step.remote for step in steps}

        first = command("run")
        assert first["promote"]["outcome"] == "awaiting_approval"
        plc.set("enable", True)
        with loop.connected():
            assert not any(step.remote for step in loop.operate(30)[0])
        assert "As a shadow, candidate" in command("review")["reason"]
        assert command("promote", "--approve")["version"] == 1

        costs = []
        with loop.connected("--write") as connector:
            loop.operate(1)  # It first watches for another writer.
            assert in_control(300) == {True}
            plc.stop()
            assert not any(step.remote for step in loop.operate(10)[0])
            plc.start()
            plc.wait_for_client()
            assert in_control(300) == {True}
            last = (plc.time - heater.PERIOD).isoformat()  # A step is logged at the next.
            until(lambda: logged().index[-1].startswith(last))
            connector.kill()
            connector.wait()
            assert not any(step.remote for step in loop.operate(10)[0])

    cost, pids_cost = map(fmean, zip(*costs, strict=True))
    assert cost < 0.8 * pids_cost
    again = command("retrain")
    assert again["retrained"]
    assert 620 <= again["ingest"]["transitions"] - first["ingest"]["transitions"] <= 632
    assert (again["service"]["version"], again["service"]["alarm"]) == (1, False)
    assert 'id="service"' in (tmp_path / again["report"]).read_text()
