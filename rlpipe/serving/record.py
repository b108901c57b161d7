"""What the service's log says: a version's real record, and where a shadow disagrees."""

from typing import Literal

from pydantic import BaseModel

from rlpipe.serving.experiments.measurement import TrialResult
from rlpipe.text import number
from rlpipe.validation.statistics import Interval

Verdict = Literal["worse", "short", "better", "level", "unknown"]
"""`worse` than the baseline, or `short` of the promise. `level`: no difference is shown."""


class Performance(BaseModel):
    version: int
    steps: int
    handed_back: int = 0
    """The steps among them in which it fell back."""
    verdict: Verdict = "unknown"
    reason: str
    measure: str = "reward of a step"
    real: float | None = None
    baseline: float | None = None
    improvement: Interval | None = None
    """As a share of the baseline's, with a 98% interval."""
    promised: Interval | None = None


class Band(BaseModel):
    """The fifth of a shadow's steps in which a reading lay between two values."""

    reading: str
    low: float
    high: float
    apart: float
    bias: float


class Disagreement(BaseModel):
    action: str
    discrete: bool
    apart: float
    """The mean distance from the plant's action. For choices, the share that differ."""
    bias: float
    most: float
    when: str
    """The time of the largest distance."""
    bands: list[Band]
    """Where the distance is largest."""
    applied: list[float]
    proposed: list[float]
    """Both over the steps around `when`."""


class Shadow(BaseModel):
    policy: str
    steps: int
    actions: list[Disagreement]


class ProbeRecord(BaseModel):
    running: bool
    reason: str


class ServiceRecord(BaseModel):
    performance: Performance | None = None
    shadow: Shadow | None = None
    trial: TrialResult | None = None
    probe: ProbeRecord | None = None
    """The latest of each."""
    hold: str | None = None
    """Why promotions are on hold, while they are."""
    hand_backs: list[str] = []
    """Why the service has handed back, until `rlpipe release`."""

    @property
    def summary(self) -> str:
        sentences = [each.reason for each in (self.probe, self.trial) if each]
        if self.trial and (saving := self.trial.saving):
            bounds = f"{number(saving.low)} to {number(saving.high)}"
            sentences.append(f"It saves {number(saving.mean)} {self.trial.saving_in} ({bounds}).")
        sentences += [self.performance.reason] if self.performance else []
        if shadow := self.shadow:
            apart = (
                f"{each.action} differed in {each.apart:.0%} of them"
                if each.discrete
                else f"{each.action} differed by {each.apart:.3g} on average"
                for each in shadow.actions
            )
            sentences.append(
                f"As a shadow, {shadow.policy} watched {shadow.steps:,} steps: {', '.join(apart)}."
            )
        return " ".join([*sentences, *self.hand_backs])
