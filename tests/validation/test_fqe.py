from pathlib import Path

import numpy as np
import pytest
from support.cli import rlpipe
from support.contest import Contest, random_log
from support.toy import tiny_pipeline, write_log

from rlpipe.data.dataset import Dataset, Layout
from rlpipe.progress import silent
from rlpipe.spaces.action import Action
from rlpipe.spaces.specs import ObservationSpec, Spaces
from rlpipe.stages.promote import promote
from rlpipe.stages.validate import validate
from rlpipe.validation.estimators.fqe_estimator import Estimates
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.rounds import LOG

LINKS, GAMMA = 4, 0.9
KINDS = {
    "continuous": Action.box((0,), (1,)),
    "discrete": Action.choice(2, start=5),
}


def fqe(steps):
    return "env=null", f"validation.fqe={{steps: {steps}, batch_size: 64, hidden: [32, 32]}}"


def chain(folder, kind, steps, ends=True, policy=None):
    """Each step moves along a ring and pays 100, or 300 for action 1. The log acts at random."""
    spaces = Spaces(observation=ObservationSpec.vector(1), action=KINDS[kind])
    layout, rows = Layout.of(spaces), 150 * LINKS
    random, link = np.random.default_rng(0), np.arange(rows) % LINKS
    table = np.zeros((rows, layout.width), np.float32)
    table[:, 0] = 1000 + link + random.uniform(0, 0.01, rows)
    table[:, 1] = 1000 + (link + 1) % LINKS
    table[:, 2] = random.integers(2, size=rows)
    table[:, layout.reward] = 100 + 200 * table[:, 2]
    table[:, layout.last] = link == LINKS - 1
    table[:, layout.terminated] = table[:, layout.last] * ends
    contest = Contest(folder)
    log = Dataset(contest.dataset(spaces, table).path)
    estimates = Estimates(contest.run(*fqe(steps)).settings, log, None, "chain")

    def alternate(observation):
        """Action 1 on the odd links."""
        return spaces.action.for_env(np.round(observation) % 2)

    policy = policy or OwnController("alternate", alternate, spaces)
    return estimates, estimates.score(policy, "test", None, silent)


ONE_LAP = 100 + 300 * GAMMA + 100 * GAMMA**2 + 300 * GAMMA**3


@pytest.mark.parametrize("kind", KINDS)
def test_a_chain_s_known_value_is_found_in_raw_units(tmp_path, kind):
    estimates, sample = chain(tmp_path, kind, steps=1200)
    assert sample.doubts == []
    assert np.mean(sample.values) == pytest.approx(ONE_LAP, rel=0.02)
    logged = estimates.logged()
    assert len(logged) == len(sample.values) < 30
    assert np.mean(logged) == pytest.approx(200 * sum(GAMMA**step for step in range(4)), rel=0.2)


def test_a_time_limit_does_not_end_the_value(tmp_path):
    _, sample = chain(tmp_path, "discrete", steps=1200, ends=False)
    assert np.mean(sample.values) == pytest.approx(ONE_LAP / (1 - GAMMA**LINKS), rel=0.02)
    assert sample.diagnostics["beyond_log"] == pytest.approx(GAMMA**LINKS)


def test_the_logged_controller_s_value_is_found_past_its_time_limits(tmp_path):
    _, sample = chain(tmp_path, "discrete", steps=1200, ends=False, policy=LOG)
    assert np.mean(sample.values) == pytest.approx(200 / (1 - GAMMA), rel=0.08)


@pytest.mark.parametrize("steps", [1, 5, 30])
def test_a_short_fit_says_that_it_has_not_settled(tmp_path, steps):
    _, sample = chain(tmp_path, "continuous", steps, ends=False)
    assert "has not settled" in sample.doubts[0]


def test_a_fit_on_a_small_noisy_log_is_wide_but_not_refused(tmp_path):
    gate = {"must_beat_baseline": False}
    write_log(tmp_path / "log.hdf5", episodes=300)  # With 100, a third of fits are doubted.
    settings = tiny_pipeline(tmp_path, env=None, validation={"fqe": {"steps": 1000}}, gate=gate)
    result = rlpipe("run", settings, "--json").json
    assert result["validate"]["doubts"] == []
    assert result["promote"]["outcome"] == "awaiting_approval"
    assert "add `simulator: {}`" in result["promote"]["reason"]
    assert "Estimates from the log" in Path(result["report"]).read_text()
    assert rlpipe("promote", settings, "--approve", "--json").json["version"] == 1


def judged(contest, gain, *overrides, table=None, approve=False):
    run = contest.run(*overrides)
    dataset = contest.dataset(table=random_log(3000) if table is None else table)
    return promote(run, validate(run, dataset, contest.candidates(gain)), approve)


def test_an_estimate_waits_for_approval_and_then_ranks_the_next_candidates(tmp_path):
    contest, settings = Contest(tmp_path), (*fqe(500), "gate.min_return=1000")
    waiting = judged(contest, 0.3, *settings)
    assert (waiting.outcome, waiting.version) == ("awaiting_approval", None)
    assert (waiting.validation.method, waiting.validation.trusted) == ("fqe", True)
    assert waiting.validation.scores["baseline"].mean == pytest.approx(0, abs=0.1)
    assert "baseline: confirmation" in [check.name for check in waiting.checks]
    approved = judged(contest, 0.3, *settings, approve=True)
    assert approved.promoted
    assert approved.validation.reused
    assert judged(contest, 0.3, *settings).reused
    unattended = ("gate.promote_on_estimate=true", "gate.baseline=null")
    assert judged(contest, 1, *settings, *unattended).outcome == "awaiting_approval"
    assert judged(contest, 1, *settings, *unattended, approve=True).version == 2


@pytest.mark.parametrize(
    ("steps", "table", "doubt"),
    [
        (3, None, "has not settled in 3 updates"),
        (50, random_log(reach=0.1), "of their range from those logged in similar states"),
        (50, random_log(episodes=1), "none of the log's 1 episode(s) is held out"),
    ],
)
def test_an_untrusted_estimate_promotes_nothing(tmp_path, steps, table, doubt):
    result = judged(Contest(tmp_path), 5, *fqe(steps), table=table, approve=True)
    assert (result.outcome, result.version) == ("refused", None)
    assert doubt in result.reason


@pytest.mark.parametrize(("gain", "strays"), [(0.3, False), (0.6, True)])
def test_a_log_without_exploration_supports_only_its_own_controller(tmp_path, gain, strays):
    table = random_log()
    table[:, 2] = np.tanh(0.3 * table[:, 0])
    validation = judged(Contest(tmp_path), gain, *fqe(1), table=table).validation
    assert validation.diagnostics["pretrained"]["stray"] < 0.08
    assert any("of their range" in doubt for doubt in validation.doubts) == strays
