"""Evidence boiled down to the figures that people read."""

from pydantic import BaseModel

from rlpipe.validation.evidence import Evidence, Method, Round
from rlpipe.validation.statistics import Interval, Score, difference, mean_interval, summarise


class Summary(BaseModel):
    method: Method
    candidate: str
    """The policy that goes before the gate."""
    scores: dict[str, Score]
    differences: dict[str, Interval]
    """The candidate's paired lead over each other policy."""
    scenarios: dict[str, dict[str, Score]]
    log: Interval | None
    """For estimates: the log's own discounted return from the same first states."""
    diagnostics: dict[str, dict[str, float]]
    doubts: list[str]
    """Why an estimate cannot be trusted."""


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
    )


def _scores(samples: Round) -> dict[str, Score]:
    return {name: summarise(sample) for name, sample in samples.items()}
