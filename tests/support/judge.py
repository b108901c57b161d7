"""A quicker judge. Its time goes by the steps of its rollouts, and hardly by how many there are."""

from contextlib import contextmanager

import pytest

from rlpipe.validation.estimators import judge, view


@contextmanager
def brief_judge(steps=125, margins=False):
    """With shorter stretches, and with none of the report's closed-loop steps. Also a decorator.

    `result` in tests/plant/test_pipeline.py and test_pid.py has the judge as it is.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TEST_STEPS", "SELECTION_STEPS"):
            patch.setattr(judge, name, min(steps, getattr(judge, name)))
        patch.setattr(view, "_closed_loop", lambda *_: [])
        if not margins:
            patch.setattr(judge.Judge, "changed", lambda *_: [])
        yield
