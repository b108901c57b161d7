"""Evidence boiled down to the figures that people read."""

from pydantic import BaseModel, computed_field

from rlpipe.validation.evidence import BASELINE, Evidence, Method, Round
from rlpipe.validation.gate import statistics
from rlpipe.validation.gate.statistics import Interval, Score, difference, mean_interval, summarise


class Summary(BaseModel):
    method: Method
    candidate: str
    """The policy that goes before the gate."""
    scores: dict[str, Score]
    differences: dict[str, Interval]
    """The candidate's lead over each other policy."""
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
    compared_steps: int | None = None
    """Where the log's episodes are shorter: the first steps over which it is compared."""
    compared: Interval | None = None
    """The candidate's return over those steps."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def trusted(self) -> bool:
        return not self.doubts

    @computed_field  # type: ignore[prop-decorator]
    @property
    def improvement(self) -> Interval | None:
        """The candidate's lead over the baseline, as a share of the baseline's absolute return."""
        if BASELINE not in self.scores or not (size := abs(self.scores[BASELINE].mean)):
            return None
        lead = self.differences[BASELINE]
        return Interval(mean=lead.mean / size, low=lead.low / size, high=lead.high / size)

    def add_log(self, evidence: Evidence) -> None:
        """Set the log beside episodes that were played."""
        assert evidence.log is not None
        self.incomparable = evidence.log.incomparable
        if lead := statistics.baseline_lead(evidence, evidence.test[self.candidate], {}):
            if steps := evidence.log.steps:
                returns = evidence.test[self.candidate].returns_over(steps)
                self.compared_steps, self.compared = steps, mean_interval(returns)
            self.scores[BASELINE] = statistics.summarise_log(evidence.log.returns)
            self.differences[BASELINE] = mean_interval(lead.values, lead.error)


def summary_of(evidence: Evidence) -> Summary:
    test, candidate = evidence.test, evidence.candidate
    leads = {name: difference(test[candidate], test[name]) for name in test if name != candidate}
    return Summary(
        method=evidence.method,
        candidate=candidate,
        scores=_scores(test),
        differences={name: mean_interval(lead.values, lead.error) for name, lead in leads.items()},
        scenarios={name: _scores(samples) for name, samples in evidence.scenarios.items()},
        log=mean_interval(evidence.logged) if evidence.logged else None,
        diagnostics={name: each.diagnostics for name, each in test.items() if each.diagnostics},
        doubts=evidence.doubts,
        advice=evidence.advice,
    )


def _scores(samples: Round) -> dict[str, Score]:
    return {name: summarise(sample) for name, sample in samples.items()}
