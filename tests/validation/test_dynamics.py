"""A cart that earns its position at each step, and falls off beyond 1."""

import numpy as np
import pytest
from support.contest import SPACES, Contest

from rlpipe.data.dataset import Dataset
from rlpipe.progress import silent
from rlpipe.spaces.action import Action
from rlpipe.validation.estimators.dynamics import ModelEstimator
from rlpipe.validation.own_controller import OwnController

LONGEST = 12
CHOICES = SPACES.model_copy(update={"action": Action.choice(3)})


def episode(push, position):
    for step in range(LONGEST):
        action, before = push(position), position
        position += 0.25 * action
        fell = abs(position) > 1
        yield [before, position, action, 1 + position, fell, fell or step == LONGEST - 1]
        if fell:
            return


def estimator(folder, spaces, steps, push=None):
    random, discrete = np.random.default_rng(0), spaces == CHOICES

    def at_random(_):
        return random.integers(-1, 2) if discrete else random.uniform(-1, 1)

    starts = random.uniform(-0.6, 0.6, 400)
    table = np.float32([row for start in starts for row in episode(push or at_random, start)])
    table[:, 2] += discrete
    contest, size = Contest(folder), f"validation.dynamics={{steps: {steps}, hidden: [32, 32]}}"
    log = Dataset(contest.dataset(spaces, table).path)
    return ModelEstimator(contest.run("env=null", size).settings, log, None, "cart")


@pytest.mark.parametrize("spaces", [SPACES, CHOICES])
def test_it_finds_the_returns_of_a_careful_and_a_reckless_controller(tmp_path, spaces):
    dynamics = estimator(tmp_path, spaces, steps=250)
    starts = dynamics.log.table[dynamics.cases("test", 50)["start"], 0]
    for push in (lambda position: int(position < 0.4), lambda position: 1):
        true = np.mean([sum(row[3] for row in episode(push, start)) for start in starts])
        own = OwnController("push", lambda now, p=push: p(now[0]) + (spaces == CHOICES), spaces)
        sample = dynamics.score(own, "test", None, silent)
        assert sample.doubts == []
        assert np.mean(sample.values) == pytest.approx(true, rel=0.15)


def test_a_model_that_cannot_give_the_log_back_is_not_trusted(tmp_path):
    untrained = estimator(tmp_path, SPACES, steps=1, push=lambda position: 0.7 - position)
    sample = untrained.score("log", "test", None, silent)
    assert "a copy of the logging controller earns" in sample.doubts[0]


def test_it_judges_a_pipeline_s_checkpoint(tmp_path):
    small = "validation={estimator: dynamics, dynamics: {steps: 200, hidden: [16]}}"
    scores = Contest(tmp_path).validate((-2, 2), "env=null", small)
    assert (scores.method, scores.candidate) == ("dynamics", "finetuned")
