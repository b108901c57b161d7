"""What validation measured: paired scores, whatever the kind of task and however they were got."""

import math
from statistics import fmean
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from rlpipe.store.documents import Document
from rlpipe.validation.limits import Excursions
from rlpipe.validation.pid import PidLoop
from rlpipe.validation.plant import PlantView

CHAMPION = "champion"
BASELINE = "baseline"
PID = "pid"
FEW = 10
"""Fewer logged episodes may agree by chance."""
Method = str
"""`rollout` for real episodes, or else the estimator's name."""
BaselineKind = Literal["log", "policy", "function"]


class Overrides(BaseModel):
    """How often the environment applied another action than the policy's."""

    count: int
    steps: int


class ChangedPlant(BaseModel):
    """How a policy fared with the plant's gain or its dead time larger by a factor."""

    gain: float
    delay: float
    oscillates: bool
    cost: float | None
    """Where it is set beside the baseline's."""


class Sample(BaseModel):
    """One policy's scores in one round. Position `i` is the same case for every policy."""

    values: list[float]
    info: dict[str, list[float]] = {}
    error: float = 0.0
    """The standard error of the method itself, which more cases would not shrink.

    A difference's error is the root of the sum of both policies' squares. So a method that knows
    the error of each policy's gain over the log gives that, and 0 for the log itself.
    """
    diagnostics: dict[str, float] = {}
    doubts: list[str] = []
    """Why these scores cannot be trusted, each as a clause."""
    advice: list[str] = []
    """What would remove the doubts, such as what to log, each as a sentence."""
    excursions: dict[str, Excursions] = {}
    """For each reading that has limits."""
    changed: list[ChangedPlant] = []
    at_bounds: float | None = None
    """The share of continuous actions that lay on a bound."""
    overrides: Overrides | None = None
    shortened: list[float] = []
    """The returns over the steps that the log's episodes have too, where those are shorter."""
    rewards: list[list[float]] = Field(default=[], exclude=True)
    """Of each episode of a rollout. Like the rest, they are for the comparison with the log."""
    terminated: list[bool] = Field(default=[], exclude=True)
    """Whether each came to a true end, and was not cut off."""
    steps: list[list[float]] = Field(default=[], exclude=True)
    """Some of their steps, each as a dataset's row up to its reward."""

    @property
    def comparable(self) -> list[float]:
        """The values to set beside the baseline's."""
        return self.shortened or self.values


Round = dict[str, Sample]
"""Samples by the policy's name."""


class LogBaseline(BaseModel):
    """What the log shows of the controller that wrote it, to set beside rollouts."""

    returns: list[float]
    """Empty where they cannot be compared."""
    steps: int | None = None
    """Where the log's episodes are the shorter: over how many first steps both are compared."""
    incomparable: str | None = None
    """Why not, as a clause."""
    excursions: dict[str, Excursions] = {}
    at_bounds: float | None = None


class Evidence(Document):
    method: Method
    candidate: str
    """The name of the policy that the selection round chose."""
    selection: Round = {}
    test: Round
    confirmation: Round = {}
    scenarios: dict[str, Round] = {}
    logged: list[float] = []
    """What the log itself earned in the test's cases, where the method can tell."""
    plant: PlantView | None = None
    loops: list[PidLoop] = []
    """Of the candidate called `pid`."""
    stalled: bool = False
    """Whether the candidate's training ended with no gradient."""
    baseline: BaselineKind | None = None
    log: LogBaseline | None = None
    """Where the baseline is the log, and the policies were rolled out."""

    @property
    def estimated(self) -> bool:
        """Whether the scores are estimates, and not observed returns."""
        return self.method != "rollout"

    @property
    def tests(self) -> list[tuple[str, Round]]:
        rounds = (("test", self.test), ("confirmation", self.confirmation))
        return [(name, scores) for name, scores in rounds if scores]

    @property
    def baseline_mean(self) -> float | None:
        if BASELINE in self.test:
            return fmean(self.test[BASELINE].values)
        return fmean(self.log.returns) if self.log and self.log.returns else None

    def gains(self, scores: Round, policy: str, rival: str) -> Sample:
        """Case by case, or else over the log's mean, whose standard error is then the `error`."""
        own = scores[policy]
        if other := scores.get(rival):
            values = np.subtract(own.values, other.values).tolist()
            return Sample(values=values, error=math.hypot(own.error, other.error))
        assert self.log is not None
        logged = np.array(self.log.returns)
        spread = logged.std(ddof=1) if len(logged) > 1 else 0.0
        if len(logged) < FEW:
            spread = max(spread, np.std(own.comparable))
        values = np.subtract(own.comparable, logged.mean()).tolist()
        return Sample(values=values, error=spread / math.sqrt(len(logged)))

    @property
    def baseline_noun(self) -> str:
        if self.baseline == "log":
            return "the logged controller" if self.estimated else "the log"
        return "the baseline"

    @property
    def doubts(self) -> list[str]:
        """Everything that speaks against the samples on which a verdict would rest."""
        doubted: dict[str, set[str]] = {}
        for name, sample in self._finalists():
            for doubt in sample.doubts:
                doubted.setdefault(doubt, set()).add(name)
        return [
            doubt if len(names) > 1 else f"for the {min(names)} policy, {doubt}"
            for doubt, names in doubted.items()
        ]

    @property
    def advice(self) -> list[str]:
        return list(dict.fromkeys(line for _, each in self._finalists() for line in each.advice))

    def _finalists(self) -> list[tuple[str, Sample]]:
        return [
            (name, scores[name])
            for _, scores in self.tests
            for name in (self.candidate, BASELINE, CHAMPION)
            if name in scores
        ]
