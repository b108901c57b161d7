"""Real reports, looked at in headless Chromium."""

# ruff: noqa: F811 - the fixture is imported by name
from pathlib import Path

import h5py
import pytest
from hypothesis import given
from hypothesis import strategies as st
from selenium.webdriver.common.by import By
from support.browser import browser  # noqa: F401
from support.cli import rlpipe
from support.contest import Contest
from support.toy import tiny_pipeline, write_log

from rlpipe.report.charts import Axis
from rlpipe.report.sweep import write_sweep_report
from rlpipe.stages.report import score_rows, verdict_markdown
from rlpipe.store.store import open_store

HOSTILE = "<img src=x onerror=alert(1)>&amp;"


def show(browser, report, width=1200):
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(Path(report).as_uri())
    return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_log(folder / f"{HOSTILE}.hdf5")
    validation = {
        "info": {"cost": "sum", "is_success": "last"},
        "scenarios": {HOSTILE: {"kwargs": {"bonus": 1}}},
        "reference": [-6, 0],
    }
    env = {"version": "https://ann:hunter2secret@example.org/sim"}
    sections = {"data": {"path": f"{HOSTILE}.hdf5"}, "env": env}
    return tiny_pipeline(
        folder, pretrain={"steps": 600, "beta": 3}, validation=validation, **sections
    )


@pytest.fixture(scope="module")
def promoted(pipeline):
    return rlpipe("run", pipeline, "--json").json


@pytest.fixture(scope="module")
def refused(pipeline, promoted):
    with h5py.File(write_log(pipeline.parent / "later.hdf5", seed=1), "r+") as log:
        log["rewards"][:] -= 10
    weak = ("pretrain.steps=1", "pretrain.eval_interval=0", "finetune=null", "data.path=later.hdf5")
    return rlpipe("run", pipeline, "--json", *(f"--set={each}" for each in weak)).json


def test_the_verdict_comes_first_and_the_scores_are_the_run_s(browser, promoted):
    find = show(browser, promoted["report"])
    assert find("main > *")[0].get_attribute("id") == "verdict"
    assert find("h1")[0].text == "Promoted to version 1"
    assert find(".reason")[0].text == promoted["promote"]["reason"]
    for name, score in promoted["validate"]["scores"].items():
        assert float(find(f".tile.{name} b")[0].text) == pytest.approx(score["mean"], rel=1e-3)
    assert len(find(".cloud circle")) == 20
    assert {"normalised", "cost", "is_success"} < {cell.text for cell in find("#scores thead th")}
    assert Path(promoted["finetune"]["path"]).name in find("#lineage")[0].text
    assert "loss_critics" in find("#losses")[0].text


def test_the_curve_runs_across_the_handoff_on_the_log_s_scale(browser, promoted):
    find = show(browser, promoted["report"])
    returns = [value for stage in ("pretrain", "finetune") for _, value in promoted[stage]["curve"]]
    dots = [dot.rect for dot in find("#curve circle")]
    heights = [dot["y"] + dot["height"] / 2 for dot in dots]
    level, logged = find("#curve .level")[0].rect["y"], promoted["ingest"]["mean_return"]
    slope = (heights[-1] - level) / (returns[-1] - logged)
    assert slope < 0
    assert heights == pytest.approx([level + slope * (value - logged) for value in returns], abs=2)
    handoff = find("#curve .handoff")[0].rect["x"]
    assert dots[0]["x"] < handoff < dots[-1]["x"]
    assert find("#curve .share")[0].rect["x"] == pytest.approx(handoff, abs=2)


def test_a_refusal_says_which_check_failed(browser, refused):
    find = show(browser, refused["report"])
    assert find("h1")[0].text == "Not promoted"
    assert any("below the champion" in line.text for line in find("#verdict .failed"))
    assert "could have gone unseen" in find("#verdict")[0].text
    assert "No episodes were evaluated" in find("#curve")[0].text


def test_drift_from_the_champion_s_data_is_shown(browser, promoted, refused):
    assert not show(browser, promoted["report"])("#drift")
    find = show(browser, refused["report"])
    assert find("#drift .warning i")[0].text == "large"
    assert find("#drift tbody tr")[0].text.startswith("reward 1.00")


@pytest.mark.parametrize("width", [340, 1200])
def test_nothing_overflows_and_labels_stay_legible(browser, promoted, refused, plant, width):
    for result in (promoted, refused, plant):
        show(browser, result["report"], width)
        overflow, labels = browser.execute_script(
            "const page = document.documentElement;"
            "const boxes = [...document.querySelectorAll('text')]"
            "  .map(label => label.getBoundingClientRect());"
            "return [page.scrollWidth - page.clientWidth,"
            "  boxes.map(box => [box.left, box.right, box.height])];"
        )
        assert overflow == 0
        assert labels
        assert all(left >= 0 and right <= width and height > 10 for left, right, height in labels)


def test_the_page_is_self_contained_and_users_text_stays_text(browser, promoted):
    find = show(browser, promoted["report"])
    assert not find("img, script, link, iframe, [src], [href]")
    assert HOSTILE in find("#data")[0].text
    assert HOSTILE in find("#scores")[0].text
    assert "example.org" in browser.page_source
    assert "hunter2secret" not in browser.page_source


def test_a_second_run_keeps_the_report_and_mends_a_damaged_one(pipeline, promoted):
    report = Path(promoted["report"])
    written, content = report.stat().st_mtime_ns, report.read_bytes()
    assert rlpipe("run", pipeline, "--json").json["report"] == str(report)
    assert report.stat().st_mtime_ns == written
    report.write_bytes(content.replace(b"Promoted", b"Refused"))
    rlpipe("run", pipeline)
    assert report.read_bytes() == content


PLANT_ESTIMATOR = """
import numpy as np
from rlpipe.extend import Estimator, Sample
from rlpipe.validation import plant, traces

class Shows(Estimator):
    def score(self, policy, purpose, scenario, progress):
        return Sample(values=np.add([-11, -9, -10], 5 * (policy != "log")))

    def view(self, finalists):
        wave = np.sin(np.arange(4000) / 100)[None, :, None] * np.ones((3, 1, 2))
        played = {
            name: traces.Traces(size * wave, size * wave, -size * np.ones((3, 4000)))
            for name, size in zip(finalists, (1, 2))
        }
        played["pretrained"].readings[:, 1234, 1] = 9
        both = traces.Comparison(self.log.spaces, played, self.settings.limits, {1: 0.0})
        fit = plant.ReadingFit(reading=HOSTILE, steps=90, error=0.25, unchanged=3)
        step = plant.StepResponse(action="a", reading=HOSTILE, size=5, members=[[0, 1], [0, 2]])
        return plant.PlantView(
            period=60,
            figures=both.figures(),
            stretches=both.stretches(),
            fits=[fit],
            responses=[step],
            ranges=[plant.ValidRange(tag=HOSTILE, low=40, high=60)],
        )
"""


@pytest.fixture(scope="module")
def plant(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plant")
    (folder / "shows.py").write_text(f"HOSTILE = {HOSTILE!r}{PLANT_ESTIMATOR}")
    file = tiny_pipeline(
        folder,
        env=None,
        pretrain={"steps": 20},
        validation={"estimator": "shows:Shows"},
        limits={"observation[1]": {"max": 1.5}},
    )
    return rlpipe("run", file, "--json").json


def test_a_plant_s_report_opens_with_its_own_units_and_ends_with_losses(browser, plant):
    find = show(browser, plant["report"])
    order = [section.get_attribute("id") for section in find("main > *")]
    assert (order[:4], order[-1]) == (["verdict", "trends", "model", "range"], "losses")
    assert find(".lead b")[0].text == "+50%"
    rows = [row.text for row in find("#figures tbody tr")]
    assert rows[0] == "reward per step -1 -2 +50%, better"
    assert rows[-1] == "highest observation[1] 9 2"
    assert find("#model tbody tr")[0].text == f"{HOSTILE} 90 minutes 0.25 3"
    assert find("#range tbody tr")[0].text == f"{HOSTILE} 40 60"
    assert not find("img")

    # A peak of one step in 4,000 is drawn, on the scale of the limit and the baseline's line.
    own, limit, other = (
        find(f"#trends svg {part}")[0].rect
        for part in (".pretrained polyline", ".limit", ".baseline polyline")
    )
    assert (limit["y"] - own["y"]) / other["height"] == pytest.approx((9 - 1.5) / 4, rel=0.1)
    assert find("#trends figcaption")[0].text == "hours"


def test_a_sweep_s_table(browser, tmp_path):
    cell = {"iqm": -200, "low": -250, "high": -150, "values": [-250, -200, -150]}
    rows = [
        {"label": HOSTILE, "seeds": 3, "failed": 0, "pretrained": cell, "finetuned": None},
        {"label": "cql", "seeds": 0, "failed": 3, "pretrained": None, "finetuned": None},
    ]
    find = show(browser, write_sweep_report(open_store(str(tmp_path)), "toy", rows, HOSTILE))
    assert find(".winner th")[0].text == HOSTILE
    assert find(".winner td")[2].text == "-200\n-250 to -150"
    assert len(find(".seed")) == 3


def test_the_verdict_as_markdown_and_rows(tmp_path):
    scenario = "validation.scenarios={'[a](b)<i>': {kwargs: {sign: -1}, min_return: 0}}"
    result = Contest(tmp_path).judge((1, 4), scenario)
    assert verdict_markdown(result).startswith("## Not promoted")
    assert r"**Failed**: in scenario '\[a\](b)\<i\>'" in verdict_markdown(result)
    means = {row["policy"]: row["mean"] for row in score_rows(result.validation)}
    assert means == {name: score.mean for name, score in result.validation.scores.items()}


@given(st.lists(st.floats(width=32), max_size=5), st.sampled_from([0, 1e6]))
def test_any_values_get_an_axis_with_distinct_labels(values, offset):
    axis = Axis.around(offset + value for value in values)
    ticks = axis.ticks()
    assert 1 <= len({label for _, label in ticks}) == len(ticks) <= 6
    assert all(0 <= axis.right(value) <= 100 for value, _ in ticks)


def test_overridden_steps_are_counted(browser, tmp_path):
    (tmp_path / "watched.py").write_text(
        "from toy_line import Line, LOW\n"
        "class Watched(Line):\n"
        "    def step(self, action):\n"
        "        if self.age >= 3:\n"
        "            return super().step(action)\n"
        "        return *super().step(LOW)[:4], {'intervene_action': LOW}\n"
    )
    brief = {"pretrain": {"steps": 5}, "finetune": {"frames": 20}, "validation": {"episodes": 4}}
    file = tiny_pipeline(tmp_path, env={"factory": "watched:Watched"}, **brief)
    result = rlpipe("run", file, "--json").json
    assert result["validate"]["overrides"]["pretrained"] == {"count": 12, "steps": 40}
    notes = " ".join(each.text for each in show(browser, result["report"])(".overrides"))
    assert "pretrained: 12 of 40 steps were overridden" in notes
    assert "finetune: 6 of 20 steps were overridden" in notes
