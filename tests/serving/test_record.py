"""The champion's real record, and what `retrain` does about it."""

import json

import numpy as np
import pytest
from support.cli import rlpipe
from support.contest import Contest, Follow
from support.service import LOGGED, TUNED, UNSTABLE, serve

from rlpipe.data.service_log import SHADOW
from rlpipe.operations.service import check_service
from rlpipe.pipeline import run_of
from rlpipe.serving.baseline import Spread
from rlpipe.serving.review import service_record


def lead_of(real, usual):
    return Spread.of(real).minus(Spread.of(usual))


def check(site):
    return check_service(run_of(site.settings))


def test_a_good_record_holds_nothing(site):
    site.promote("first", improvement={"mean": 0.4, "low": 0.3, "high": 0.5})
    assert check(site) is None
    serve(site, TUNED, steps=100)
    assert (check(site).verdict, "too few" in check(site).reason) == ("unknown", True)
    serve(site, LOGGED, steps=20_000, mode=SHADOW, day=10)
    serve(site, TUNED, steps=10_000, day=30)
    found = check(site)
    assert (found.verdict, found.alarm, found.promised.mean) == ("better", False, 0.4)
    assert site.registry.read().hold is None


def test_a_worse_champion_holds_promotions_once(site):
    site.promote("first")
    serve(site, UNSTABLE)
    assert rlpipe("review", site.file, "--json").json["verdict"] == "worse"
    assert site.registry.read().hold is None
    found = check(site)
    assert (found.verdict, found.alarm, found.rolled_back) == ("worse", True, False)
    assert "worse than the baseline" in site.registry.read().hold.reason
    page = (site.folder / found.report).read_text()
    assert "worse than the baseline" in page
    assert "on hold" in page
    rlpipe("release", site.file)
    assert not check(site).alarm
    assert (site.registry.read().hold, site.registry.read().champion) == (None, 1)


@pytest.mark.parametrize(
    ("formula", "factor"),
    [
        ("-abs(next(temp)-temp_sp) - 0.1*abs(power - prev(power))", 1),
        ("-2 * abs(next(Temp) - temp_sp) - 0.2 * abs(power - prev(power))", 2),
    ],
)
def test_both_records_are_scored_by_todays_formula(site, formula, factor):
    site.promote("first", improvement={"mean": 0.4, "low": 0.3, "high": 0.5})
    serve(site, TUNED, steps=300)
    before = service_record(site.settings, site.store).performance
    site.change(data={"reward": formula})
    after = service_record(site.settings, site.store).performance
    expected = pytest.approx([factor * before.baseline, factor * before.real], rel=1e-3)
    assert [after.baseline, after.real] == expected
    assert (after.promised is not None) == (factor == 1)


def test_no_interval_cuts_a_cost_by_more_than_all_of_it(site):
    site.promote("first")
    serve(site, TUNED, steps=200 + 2, day=1)
    found = service_record(site.settings, site.store).performance
    share = found.improvement
    assert share.mean == pytest.approx(1 - found.real / found.baseline)
    assert 0.5 < share.mean < share.high < 1
    assert (share.low > 0) == (found.verdict == "better")


def test_a_tick_with_nothing_to_learn_still_checks_the_service(site):
    site.change(retrain={"min_new_transitions": 10**6})
    site.promote("first")
    serve(site, UNSTABLE)
    tick = rlpipe("retrain", site.file, "--json", "--set=data.path=heater.csv").json
    assert (tick["retrained"], tick["service"]["alarm"]) == (False, True)


def test_a_broken_promise_holds_promotions_but_rolls_nothing_back(site):
    site.change(service={"record": {"rollback": True}})
    site.promote("first", improvement={"mean": 0.9, "low": 0.85, "high": 0.95})
    serve(site, LOGGED, steps=5000)
    found = check(site)
    assert (found.verdict, found.alarm, found.rolled_back) == ("short", True, False)
    assert site.registry.read().hold is not None


@pytest.mark.parametrize(("versions", "after"), [(["first"], None), (["second", "first"], 1)])
def test_rolling_back_by_itself_is_a_setting(site, versions, after):
    site.change(service={"record": {"rollback": True}})
    for name in versions:
        site.promote(name)
    serve(site, UNSTABLE)
    serve(site, UNSTABLE, mode=SHADOW)  # A second connector saw the same, and it is no baseline.
    assert check(site).rolled_back
    assert json.loads(site.store.read("heater/champion.json"))["version"] == after
    again = check(site)
    assert (again.verdict, again.alarm, site.registry.read().champion) == ("worse", False, after)


def test_episodes_that_can_end_are_compared_by_their_returns_and_learned_from(site, hosted):
    Contest(site.folder).judge(4)
    site.change(
        service={"record": {"min_steps": 50}, "guards": {"record": False}}, data={"path": "service"}
    )
    env = Follow(sign=-1)  # The plant is not what the policy was judged in.
    with hosted() as client:
        for seed in range(40):
            told, ended = {}, False
            observation, _ = env.reset(seed=seed)
            while True:
                body = {"readings": observation.tolist(), "terminated": ended} | told
                action = client.post("/step", json=body).json()["action"]
                if ended:
                    break
                observation, reward, ended, _, _ = env.step(list(action.values()))
                told = {"last_reward": reward}
    found = service_record(site.settings, site.store).performance
    assert (found.verdict, found.measure) == ("worse", "return of an episode")
    learned = rlpipe("ingest", site.file, "--json").json
    assert (learned["transitions"], learned["terminals"]) == (120, 40)
    assert learned["mean_return"] == pytest.approx(found.real)


def test_the_report_shows_where_a_shadow_disagrees(site):
    site.promote("first")

    def bolder_when_warm(readings, action):
        return {"power": action["power"] + 3 * (readings["ambient"] > 24)}

    serve(site, LOGGED, mode=SHADOW, propose=bolder_when_warm)
    found = rlpipe("review", site.file, "--json").json
    assert "version 1 watched 1,500 steps" in found["reason"]
    rows = (site.folder / found["report"]).read_text().split("<tr><th>")
    assert rows[3].startswith("ambient from 2")
    assert "<td>3</td><td>3</td>" in rows[3]


def test_an_equal_controller_seldom_raises_an_alarm_however_often_it_is_looked_at():
    """Rewards as a plant's are: alike from step to step, with a long tail after rare upsets."""
    random, alarms, caught, trials = np.random.default_rng(0), 0, 0, 100

    def rewards(steps):
        upsets = (random.random(steps) < 1 / 150) * random.uniform(0, 25, steps)
        return -0.5 - np.convolve(upsets, 0.97 ** np.arange(300))[:steps]

    for _ in range(trials):
        usual, real = rewards(20_000), rewards(6000)
        alarms += any(lead_of(real[:n], usual).high < 0 for n in range(200, 6001, 400))
        caught += lead_of(2 * real, usual).high < 0
    assert alarms <= 0.1 * trials
    assert caught >= 0.75 * trials
