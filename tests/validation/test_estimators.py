"""An estimator of the user's own."""

import pytest
from support.contest import Contest

from rlpipe.config.overrides import check_untrusted
from rlpipe.errors import DivergenceError, InputError
from rlpipe.stages import validate

OWN_CODE = """
from rlpipe.extend import Estimator, Sample

class Direct(Estimator):
    def score(self, policy, purpose, scenario, progress):
        rows = self.log.rows_of(self.held_out)
        observations = self.log.table[rows, self.log.layout.observation]
        rewards = SIGN * observations * self.actions(policy, rows)
        return Sample(values=rewards.ravel().tolist())

class Uneven(Estimator):
    def score(self, policy, purpose, scenario, progress):
        return Sample(values=[1.0] * (2 + (policy == "log")))

class Unfinished(Estimator):
    pass
"""


@pytest.fixture
def contest(tmp_path):
    (tmp_path / "own_estimator.py").write_text(f"SIGN = 1{OWN_CODE}")
    return Contest(tmp_path)


def named(estimator):
    return "env=null", f"validation.estimator={estimator}"


def test_it_scores_the_candidate_and_the_log_and_its_source_counts(contest):
    own = named("own_estimator:Direct")
    first, before = contest.judge(2, *own), validate.settings(contest.run(*own))
    assert (first.outcome, first.validation.method) == ("awaiting_approval", "own_estimator:Direct")
    assert first.validation.differences["baseline"].low > 0.2
    assert contest.validate(2, *own).reused
    (contest.folder / "own_estimator.py").write_text(f"SIGN = -1{OWN_CODE}")
    assert validate.settings(contest.run(*own)) != before
    assert "clearly worse than the logged controller" in contest.judge(2, *own).reason


def test_an_installed_one_goes_by_its_entry_point(contest, monkeypatch):
    package = contest.folder / "site" / "theirs-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[rlpipe.estimators]\ndirect = own_estimator:Direct")
    monkeypatch.syspath_prepend(package.parent)
    assert contest.validate(2, *named("direct")).method == "direct"


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        ("fqee", "no estimator 'fqee'. Choose one of fqe"),
        ("rollout", "no estimator 'rollout'"),
        ("simulator", "needs `simulator: {}`"),
        ("own_estimator:Unfinished", "that has `score`"),
        ("absent:Direct", "cannot import absent"),
    ],
)
def test_a_wrong_one_is_named_before_training(contest, estimator, message):
    with pytest.raises(InputError, match=message):
        validate.check(contest.run(*named(estimator)), contest.dataset())


def test_scores_that_cannot_be_compared_are_refused(contest):
    with pytest.raises(InputError, match="on the same cases"):
        contest.validate(2, *named("own_estimator:Uneven"))
    (contest.folder / "own_estimator.py").write_text(f"SIGN = float('nan'){OWN_CODE}")
    with pytest.raises(DivergenceError, match="not finite"):
        contest.validate(2, *named("own_estimator:Direct"))


@pytest.mark.parametrize(
    "override", ["validation.estimator=os:abort", "validation={estimator: x}", "gate.baseline=a:b"]
)
def test_a_deployment_s_caller_can_name_no_code(override):
    with pytest.raises(InputError, match="cannot set"):
        check_untrusted(override)
