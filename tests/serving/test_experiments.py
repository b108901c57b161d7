"""`rlpipe probe` and `rlpipe trial`, as `host` and `connect` carry them out."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
from support.cli import rlpipe
from support.connector import connecting
from support.service import MAX_MOVE, ROWS, exported, heater, heater_plc, until

from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.kinds.control import Control
from rlpipe.operations import experiments
from rlpipe.operations.experiments import newly_ended
from rlpipe.pipeline import run_of
from rlpipe.serving.experiments.measurement import TrialProgress
from rlpipe.serving.experiments.probe import ProbePlan, ProbeProgress
from rlpipe.serving.experiments.running import Files

LATER, PROBE_STEPS, BLOCK = ROWS + 100, 320, 16
STILL = {"temp": 55.0, "temp_sp": 55.0, "ambient": 20.0}


@pytest.fixture(scope="module")
def judged(trained, tmp_path_factory):
    """With a candidate of which the log shows too little, and no champion."""
    site = trained.copy(tmp_path_factory.mktemp("judged") / "site")
    site.change(
        data={"path": "heater.csv", "episode_length": 100},
        validation={"holdout": 0.3, "fqe": {"steps": 20}},
        service={"trial": {"washout": "4min"}, "probe": {"duration": f"{PROBE_STEPS}min"}},
    )
    verdict = rlpipe("run", site.file, "--json").json
    assert verdict["promote"]["outcome"] == "refused"
    site.policies = site.policies | {"candidate": Path(verdict["validate"]["policy"])}
    return site


@pytest.fixture
def site(judged, tmp_path, monkeypatch):
    monkeypatch.setattr(Control, "onnx", lambda *_: exported(judged.policies["candidate"]))
    return judged.copy(tmp_path / "site")


def command(site, name, *options):
    return rlpipe(name, site.file, "--json", *options).json


def start_trial(site):
    candidate = site.registry.read().verdicts()[0][1].candidate_id
    return rlpipe("trial", site.file, "--start", f"--candidate={candidate}", "--json")


def start_probe(site, *options):
    command(site, "probe", "--start", *options)
    return Files(site.registry, 1).plan(ProbePlan)


def ask(client, step, readings, own, unit="a"):
    now = (heater.START + (LATER + step) * heater.PERIOD).replace(tzinfo=UTC).isoformat()
    body = {"unit": unit, "readings": readings, "time": now} | ({"own": own} if own else {})
    answer = client.post("/step", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


class Loop:
    """The heater at one setpoint, under a controller of its own."""

    def __init__(self, controller=None, unit="a"):
        self.plant, self.controller = heater.Plant(3, quiet=True), controller or heater.PID()
        self.unit, self.rows = unit, []

    def run(self, client, steps):
        for _ in range(steps):
            own = self.controller(readings := self.plant.readings())
            answer = ask(client, len(self.rows), readings, own, self.unit)
            self.plant.step(answer["action"])
            self.rows.append(readings | {"own": own["power"], "mode": answer["mode"]})
            self.rows[-1]["applied"] = answer["action"]["power"]
        return pd.DataFrame(self.rows)


class Scripted:
    """A plant whose error is a function of the modes so far, so that the truth is known."""

    def __init__(self, error, unit="a"):
        self.error, self.unit, self.modes, self.powers = error, unit, [], [50.0]
        self.random = np.random.default_rng(0)

    def run(self, client, steps, own=True):
        for _ in range(steps):
            size = self.error(self.modes or ["baseline"]) + self.random.uniform(-0.3, 0.3)
            readings = STILL | {"temp": 55 + size, "power": self.powers[-1]}
            readings["ambient"] += self.random.uniform()
            answer = ask(client, len(self.modes), readings, own and {"power": 50}, self.unit)
            self.modes.append(answer["mode"])
            self.powers.append(answer["action"]["power"])
        return answer


def by_mode(policy, baseline):
    return lambda modes: policy if modes[-1] == "policy" else baseline


def test_own_is_the_answer_wherever_no_policy_acts(site, hosted):
    with hosted() as client:
        answer = ask(client, 0, STILL, {"power": 41})
        assert (answer["action"], answer["mode"]) == ({"power": 41}, "baseline")
        site.promote("first")
        client.follow()
        assert ask(client, 1, STILL, {"power": 41})["mode"] == "policy"
        answer = ask(client, 2, STILL | {"temp": None}, {"power": 47})
        assert (answer["action"], answer["mode"]) == ({"power": 47}, "baseline")
        for wrong in ({"own": {"valve": 1}}, {"own": {"power": 1}, "applied": {"power": 1}}):
            refusal = client.post("/step", json={"readings": STILL} | wrong)
            assert refusal.json()["error"].startswith("own: ")


def test_the_plan_is_shown_first_and_is_a_sheet(site):
    shown = command(site, "probe")
    assert (shown["running"], shown["steps"], site.registry.read().running) == (
        False,
        PROBE_STEPS,
        None,
    )
    assert shown["cost"] > 0
    assert shown["excursions"]["temp"] > 0
    sheet = pd.read_csv(shown["sheet"])
    assert list(sheet["move by"].cumsum()) == pytest.approx(list(sheet["offset"]))
    tight = command(site, "probe", "--set=limits.temp={max: 58}")
    assert tight["actions"]["power"]["size"] < shown["actions"]["power"]["size"] <= 5
    assert start_probe(site).actions["power"].levels == list(sheet["offset"])
    assert "Probe 1 is running" in start_trial(site).err
    assert "A person stopped it" in command(site, "probe", "--stop")["reason"]
    run = run_of(site.settings)
    assert ([each.kind for each in newly_ended(run)], newly_ended(run)) == (["probe"], [])
    assert "No probe" in rlpipe("probe", site.file, "--stop").err


def test_of_two_starts_at_once_the_later_leaves_the_plan_alone(site, monkeypatch):
    plan = experiments.plan_probe(run_of(site.settings))
    planning, planned = threading.Event(), threading.Event()

    def first_is_slow(run):
        if planning.is_set():
            return plan.model_copy(update={"steps": 1})
        planning.set()
        planned.wait(30)
        return plan

    monkeypatch.setattr(experiments, "plan_probe", first_is_slow)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(experiments.start_probe, run_of(site.settings))
        assert planning.wait(30)
        second = pool.submit(experiments.start_probe, run_of(site.settings))
        wait([second], timeout=1)
        planned.set()
    (started,) = (each.result()[1] for each in (first, second) if not each.exception())
    assert Files(site.registry, 1).plan(ProbePlan).steps == started.steps
    with pytest.raises(InputError, match="Probe 1 is running"):
        second.result()


def test_a_probe_adds_its_steps_to_a_pid_and_to_a_schedule_and_marks_them(site, hosted):
    plan = start_probe(site, "--set=limits={}", "--set=service.probe.size={power: 1}")
    loops = Loop(), Loop(lambda _: {"power": 50.0}, "b")
    with hosted() as client:
        for steps in (PROBE_STEPS, 3):
            pid, schedule = [loop.run(client, steps) for loop in loops]
        client.follow()
        # The probe's file is finished by the log's own thread, while the service goes on.
        until(lambda: command(site, "ingest")["transitions"] > ROWS)
        marked = Dataset(Path(command(site, "ingest")["path"]))
    levels = [plan.actions["power"].level(step) for step in range(len(pid))]
    assert list((pid.applied - pid.own).cumsum()) == pytest.approx(levels, abs=1e-6)
    assert list(schedule.applied - 50) == pytest.approx(levels, abs=1e-6)
    assert list(pid["mode"]) == ["probe"] * PROBE_STEPS + ["baseline"] * 3
    assert "on 2 units" in site.registry.read().history[-1].reason
    assert not marked.test_steps[: ROWS - 2].any()
    actions, steps = marked.table[ROWS:, marked.layout.action], marked.test_steps[ROWS:]
    assert np.isclose(actions - steps, 50).sum() >= PROBE_STEPS - 3
    assert set(steps.flat) == {-1, -0.5, 0, 0.5, 1}


def test_a_probe_keeps_the_limits_and_backs_off(site, hosted):
    steps = "--set=service.probe.size={power: 20}"
    start_probe(site, steps, "--set=limits.temp={min: 45, max: 65}")
    with hosted() as client:
        rows = Loop().run(client, 250)
        command(site, "probe", "--stop")
        client.follow()
        assert ask(client, 250, STILL | {"power": 50}, {"power": 51})["mode"] == "baseline"
    assert MAX_MOVE - 1e-6 <= (rows.applied - rows.power).abs().max() <= MAX_MOVE + 1e-6
    assert {*rows["mode"]} == {"probe", "baseline"}
    assert 45 < rows.temp.min() < rows.temp.max() < 65


def test_the_export_gives_way_to_a_probes_marks(site, hosted):
    start_probe(site)
    with hosted() as client:
        Loop().run(client, 100)
    heater.write_log(site.folder / "heater.csv", LATER + 200)
    dataset = Dataset(Path(command(site, "ingest")["path"]))
    assert dataset.test_steps.any(1).sum() > 90
    assert LATER + 190 < len(dataset.table) < LATER + 200


def test_inspect_reads_a_probes_log_as_ingest_does(site, hosted):
    start_probe(site)
    with hosted() as client:
        Loop().run(client, 100)
    inspected, ingested = command(site, "inspect"), command(site, "ingest")
    assert inspected["transitions"] == ingested["transitions"] > ROWS + 90
    assert inspected["sources"] == ingested["sources"]


def test_a_won_trial_is_the_gates_evidence(site, hosted):
    assert "was refused: `--candidate" in rlpipe("trial", site.file, "--start").err
    site.change(service={"money": {"currency": "<b>EUR", "per_reward": 0.5}})
    assert start_trial(site).json["block"] == BLOCK
    plants = [Scripted(by_mode(2, 4), unit) for unit in "ab"]
    with hosted() as client:
        for _, plant in itertools.product(range(12), plants):
            plant.run(client, BLOCK)
            client.follow()
        assert plants[0].run(client, 3)["action"] == {"power": 50}
    assert plants[0].modes[: 8 * BLOCK] != plants[1].modes[: 8 * BLOCK]
    assert abs(np.diff(plants[0].powers)).max() <= MAX_MOVE + 1e-6
    review = command(site, "review")
    trial, error = review["trial"], review["trial"]["parts"][0]
    assert (trial["verdict"], trial["blocks"] <= 16) == ("better", True)
    assert error["difference"]["low"] < 2 < error["difference"]["high"]
    assert 0.4 < trial["improvement"]["low"] < trial["improvement"]["high"] < 0.6
    assert trial["saving"]["mean"] == pytest.approx(0.5 * 1440 * 2, rel=0.1)
    assert "measured saving, &lt;b&gt;EUR a day" in Path(review["report"]).read_text()
    assert "has had its trial" in start_trial(site).err
    verdict = command(site, "promote")
    assert (verdict["outcome"], verdict["checks"][0]["name"]) == ("promoted", "trial")
    assert site.registry.read().winner is None


def test_what_a_block_leaves_behind_counts_for_nobody(site, hosted):
    """The candidate empties a tank: it gains while it starts, and the next block pays."""

    def error(modes):
        fresh = len(modes) > 3 and modes[-4] != modes[-1]
        return 3 + fresh * (-2.5 if modes[-1] == "policy" else 2.5)

    start_trial(site)
    with hosted() as client:
        Scripted(error).run(client, 20 * BLOCK + 1)
        client.follow()
    trial = command(site, "review")["trial"]
    assert (trial["verdict"], trial["blocks"]) == ("running", 20)
    assert -0.12 < trial["improvement"]["low"] < trial["improvement"]["high"] < 0.08
    assert command(site, "trial", "--stop")["verdict"] == "level"
    assert "goes on" in start_trial(site).json["reason"]
    assert command(site, "review")["trial"]["blocks"] == 20


def test_a_worse_candidate_loses_to_the_champion_and_cannot_be_approved(site, hosted):
    site.promote("second")
    start_trial(site)
    with hosted() as client:
        plant = Scripted(by_mode(4, 2))
        plant.run(client, 12 * BLOCK + 1, own=False)
        client.follow()
        assert plant.run(client, 1, own=False)["version"] == 1
    assert {*plant.modes} == {"policy", "baseline"}
    assert command(site, "review")["trial"]["verdict"] == "worse"
    candidate = site.registry.read().verdicts()[0][1].candidate_id
    verdict = command(site, "promote", "--approve", f"--candidate={candidate}")
    assert "on the plant it was worse than version 1" in verdict["reason"]


def test_a_broken_limit_ends_a_trial_at_once(site, hosted):
    site.change(limits={"temp": {"max": 75}}, service={"guards": {"sensors": False}})
    start_trial(site)
    with hosted() as client:
        plant = Scripted(lambda modes: 21 if modes[-3:] == ["policy"] * 3 else 1)
        plant.run(client, 4 * BLOCK)
        client.follow()
    assert plant.modes.count("policy") == 3
    trial = command(site, "review")["trial"]
    assert trial["verdict"] == "worse"
    assert "temp of unit 'a' broke its limit" in trial["reason"]


@pytest.mark.parametrize(("baseline", "verdict"), [(2, "worse"), (12, "running")])
def test_the_records_guard_ends_a_trial_unless_both_sides_do_badly(site, hosted, baseline, verdict):
    site.change(service={"trial": {"washout": "55min"}, "guards": {"sensors": False}})
    start_trial(site)
    with hosted() as client:
        Scripted(by_mode(12, baseline)).run(client, 441)
        client.follow()
    review = command(site, "review")
    assert review["trial"]["verdict"] == verdict
    assert "Handed back" not in review["reason"]


def test_a_hand_back_or_a_lost_store_halts_it(site, hosted):
    start_probe(site)
    registry = site.folder / "runs/heater/registry.json"
    with hosted() as client:
        loop, whole = Loop(), registry.read_bytes()
        loop.run(client, 2)
        for content in (b"", whole):
            registry.write_bytes(content)
            client.follow()
            loop.run(client, 1)
        client.follow.__self__.hand_backs.add("a", "it swings.")
        rows = loop.run(client, 1)
        client.follow()
    assert list(rows["mode"]) == ["probe", "probe", "baseline", "probe", "baseline"]
    assert "handed back: it swings" in site.registry.read().history[-1].reason


@pytest.mark.parametrize("kind", ["probe", "trial"])
def test_a_killed_service_goes_on_with_the_same_plan(site, hosted, kind):
    plan = start_probe(site) if kind == "probe" else start_trial(site)
    twin, stop = site.copy(site.folder.with_name("twin")), 5 * BLOCK + 7
    files, model = Files(site.registry, 1), ProbeProgress if kind == "probe" else TrialProgress
    killed, spared = Loop(), Loop()
    with site.host() as process, httpx.Client(base_url=f"http://{process.address}") as client:
        killed.run(client, stop)
        until(lambda: [unit.step for unit in files.units(model)] == [stop - 1])
    assert process.returncode == -9
    with hosted() as client:
        rows = killed.run(client, stop)
        client.follow()
    site.folder, site.file = twin.folder, twin.file
    with hosted() as client:
        expected = spared.run(client, 2 * stop)
    assert list(rows["mode"]) == list(expected["mode"])
    if kind == "probe":
        assert list(rows.applied) == pytest.approx(list(expected.applied))
        assert sum(start > stop for start in plan.actions["power"].starts)
    else:
        assert [block.present for block in files.units(model)[0].blocks[:-1]] == [BLOCK] * 10


def test_over_opc_ua_both_wait_for_the_enable_tag(site):
    with heater_plc.Plc(seed=1, start=heater.START.replace(year=2026), quiet=True) as plc:
        site.change(service={"opcua": plc.settings}, limits={"power": {"max_move": 50}})
        plan = start_probe(site).actions["power"]
        with connecting(site, write=True) as follower:
            plc.wait_for_client()
            assert not any(step.remote for step in plc.run(4))
            plc.set("enable", True)
            probed = plc.run(plan.starts[2] + 2)
            command(site, "probe", "--stop")
            start_trial(site)
            follower.refresh()
            time.sleep(0.5)  # A scan that is under way does not know of the trial.
            tried = [step.remote for step in plc.run(2 * BLOCK)]
            plc.set("enable", False)
            assert not any(step.remote for step in plc.run(2 * BLOCK))
    assert [n for n, step in enumerate(probed) if step.remote] == plan.starts[:3]
    marks = site.logged()["probe.power"].dropna()
    assert list(marks) == pytest.approx([plan.level(n) for n in range(len(probed))], abs=1e-6)
    assert sorted([tried[:BLOCK], tried[BLOCK:]]) == [[False] * BLOCK, [True] * BLOCK]
