"""Evidence boiled down to the figures that people read."""

import numpy as np
from pydantic import BaseModel, computed_field

from rlpipe.config.validation import Margins
from rlpipe.validation.evidence import BASELINE, PID, Evidence, Method, Overrides, Round, Sample
from rlpipe.validation.margins import measured
from rlpipe.validation.pid import PidLoop
from rlpipe.validation.statistics import Interval, Score, mean_interval, summarise


class Pid(BaseModel):
    policy: str | None = None
    """Its checkpoint."""
    loops: list[PidLoop]
    improvement: Interval | None


class Summary(BaseModel):
    method: Method
    candidate: str
    """The policy that goes before the gate."""
    scores: dict[str, Score]
    differences: dict[str, Interval]
    """The candidate's gain over each other policy."""
    scenarios: dict[str, dict[str, Score]]
    log: Interval | None
    """For estimates: the log's own discounted return from the same first states."""
    diagnostics: dict[str, dict[str, float]]
    doubts: list[str]
    """Why an estimate cannot be trusted."""
    advice: list[str] = []
    """What would remove those doubts."""
    incomparable: str | None = None
    """Why the log is no baseline for these episodes, if it is none."""
    overrides: dict[str, Overrides] = {}
    """For each policy whose actions were overridden in the test."""
    compared_steps: int | None = None
    """Where the log's episodes are shorter: the first steps over which it is compared."""
    compared: Interval | None = None
    """The candidate's return over those steps."""
    improvement: Interval | None = None
    """The candidate's gain over the baseline, as a share of the baseline's absolute return."""
    pid: Pid | None = None
    margins: Margins | None = None
    """The candidate's, as factors on the plant's gain and on its dead time."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def trusted(self) -> bool:
        return not self.doubts

    def normalise(self, random: float, expert: float) -> None:
        """Put each score on a scale from a random policy (0) to an expert (100)."""
        for score in self.scores.values():
            ends = score.model_dump(include={"mean", "low", "high"})
            score.normalized = Interval(
                **{end: 100 * (value - random) / (expert - random) for end, value in ends.items()}
            )


def summary_of(evidence: Evidence) -> Summary:
    test, candidate, log = evidence.test, evidence.candidate, evidence.log
    samples = test | ({BASELINE: Sample(values=log.returns)} if log and log.returns else {})
    gains = {name: evidence.gains(test, candidate, name) for name in samples if name != candidate}
    return Summary(
        method=evidence.method,
        candidate=candidate,
        scores=_scores(samples),
        differences={name: mean_interval(each.values, each.error) for name, each in gains.items()},
        scenarios={name: _scores(samples) for name, samples in evidence.scenarios.items()},
        log=mean_interval(evidence.logged) if evidence.logged else None,
        diagnostics={name: each.diagnostics for name, each in test.items() if each.diagnostics},
        doubts=evidence.doubts,
        advice=evidence.advice,
        overrides={name: each.overrides for name, each in test.items() if each.overrides},
        incomparable=log.incomparable if log else None,
        improvement=_improvement(evidence, candidate),
        pid=Pid(loops=evidence.loops, improvement=_improvement(evidence, PID))
        if evidence.loops
        else None,
        margins=measured(test[candidate], test.get(BASELINE)),
        compared_steps=log.steps if log else None,
        compared=mean_interval(test[candidate].shortened) if log and log.steps else None,
    )


def _improvement(evidence: Evidence, policy: str) -> Interval | None:
    if not (baseline := evidence.baseline_mean):
        return None
    gains = evidence.gains(evidence.test, policy, BASELINE)
    values = np.array(gains.values)
    if evidence.method == "simulator":
        # The delta method for a ratio, since a stretch that costs more also gains more.
        sizes = np.array(evidence.test[BASELINE].values) / baseline
        values -= values.mean() * (sizes - 1) * (sizes > 0).all()
    return mean_interval((values / abs(baseline)).tolist(), gains.error / abs(baseline))


def _scores(samples: Round) -> dict[str, Score]:
    return {name: summarise(sample) for name, sample in samples.items()}
