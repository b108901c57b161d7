"""What validation measured: paired scores, whatever the kind of task and however they were got."""

from typing import Literal

from pydantic import BaseModel

from rlpipe.store.documents import Document

CHAMPION = "champion"
Method = Literal["rollout", "fqe"]


class Sample(BaseModel):
    """One policy's scores in one round. Position `i` is the same case for every policy."""

    values: list[float]
    info: dict[str, list[float]] = {}
    error: float = 0.0
    """The standard error of the method itself, which more cases would not shrink."""
    diagnostics: dict[str, float] = {}
    doubts: list[str] = []
    """Why these scores cannot be trusted, each as a clause."""


Round = dict[str, Sample]
"""Samples by the policy's name."""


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

    @property
    def estimated(self) -> bool:
        """Whether the scores are estimates of discounted values, and not observed returns."""
        return self.method != "rollout"

    @property
    def doubts(self) -> list[str]:
        """Everything that speaks against the samples on which a verdict would rest."""
        found = (
            f"for the {name} policy, {doubt}"
            for scores in (self.test, self.confirmation)
            for name in (self.candidate, CHAMPION)
            if name in scores
            for doubt in scores[name].doubts
        )
        return list(dict.fromkeys(found))
