"""What the registry holds: numbered versions, and the history of every decision."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, Field

from rlpipe.errors import InputError
from rlpipe.store.documents import Document

Outcome = Literal["promoted", "refused", "held", "awaiting_approval"]
ExperimentKind = Literal["probe", "trial"]
Event = Outcome | ExperimentKind | Literal["rollback", "hold", "release"]
TrialVerdict = Literal["better", "worse", "level"]


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


class Check(BaseModel):
    name: str
    passed: bool
    finding: str


class Verdict(BaseModel):
    candidate: str
    weights: str
    """The candidate's SHA-256."""
    validation: str
    trial: str
    """A digest of all the candidates and of how they were measured."""
    terms: str
    """A digest of the gate and of how the candidates were measured."""
    against: int | None
    """The version that was the champion."""
    final: bool = False
    """The gate decided, so these weights are not judged on these terms again."""
    checks: list[Check] = []
    unseen_failure_rate: float | None = None

    @property
    def candidate_id(self) -> str:
        return self.weights[:12]

    def knows(self, trial: "Experiment") -> bool:
        """Whether the gate had that trial's outcome before it."""
        return any((c.name, c.passed) == ("trial", trial.verdict == "better") for c in self.checks)


class Entry(BaseModel):
    at: datetime = Field(default_factory=_now)
    event: Event
    reason: str
    champion: int | None
    """The champion's version afterwards."""
    verdict: Verdict | None = None


class Version(BaseModel):
    number: int
    at: datetime = Field(default_factory=_now)
    candidate: str
    weights: str
    """The checkpoint's SHA-256."""
    onnx: str | None = None
    """The SHA-256 of its export, once there is one."""
    replaces: int | None
    rolled_back: bool = False
    method: str
    score: float
    improvement: dict[str, float] | None = None
    """The `mean`, `low` and `high` of its gain over the baseline, as validation gave them."""
    task: str | None
    """The environment's name without its version, where it has one."""
    holdout: float
    """The share of its log that training did not see."""
    origin: str | None
    """The artifact that held the checkpoint, unless it came from outside the store."""
    dataset: str
    lineage: list[str]
    """Every artifact that led to it, its validation first."""

    @property
    def checksums(self) -> dict[str, str]:
        return {"policy": self.weights} | ({"onnx": self.onnx} if self.onnx else {})

    @property
    def files(self) -> dict[str, str]:
        """Relative to the pipeline's folder. No two sets of weights ever share a name."""
        names = {"policy": "policy.safetensors", "onnx": "policy.onnx"}
        folder = f"versions/{self.number}-{self.weights[:12]}"
        return {kind: f"{folder}/{names[kind]}" for kind in self.checksums}


class Experiment(BaseModel):
    """A probe or a trial. Its plan and its progress lie in `experiments/<number>/`."""

    number: int
    kind: ExperimentKind
    against: int | None
    """The version that was the champion."""
    weights: str | None = None
    """The SHA-256 of a trial's candidate."""
    starts: int = 1
    """A trial that was stopped may be started again, and then goes on from its blocks."""
    running: bool = True
    verdict: TrialVerdict | None = None
    reason: str
    """What the history last said of it."""

    def __str__(self) -> str:
        return f"{self.kind.capitalize()} {self.number}"

    @property
    def rival(self) -> str:
        return f"version {self.against}" if self.against else "the plant's own controller"


class Ledger(Document):
    format: int = 2
    versions: list[Version] = []
    history: list[Entry] = []
    experiments: list[Experiment] = []

    @property
    def running(self) -> Experiment | None:
        """There is one at a time."""
        return next((each for each in self.experiments if each.running), None)

    def trial_of(self, weights: str) -> Experiment | None:
        """Against today's champion."""
        own = (each for each in self.experiments if each.weights == weights)
        return next((each for each in own if each.against == self.champion), None)

    @property
    def winner(self) -> Verdict | None:
        """On the candidate that has won its trial, until the gate has decided on that."""
        for trial in self.experiments:
            if trial.weights and trial.verdict == "better" and trial.against == self.champion:
                past = [each for _, each in self.verdicts() if each.weights == trial.weights]
                if not any(each.final and each.knows(trial) for each in past):
                    return past[0]
        return None

    @property
    def champion(self) -> int | None:
        return self.history[-1].champion if self.history else None

    @property
    def reigning(self) -> Version | None:
        return None if self.champion is None else self.version(self.champion)

    @property
    def hold(self) -> Entry | None:
        """The entry that put promotions on hold, while they are."""
        switches = [entry for entry in self.history if entry.event in ("hold", "release")]
        return switches[-1] if switches and switches[-1].event == "hold" else None

    def version(self, number: int) -> Version:
        return self.versions[number - 1]

    def verdicts(self) -> list[tuple[Entry, Verdict]]:
        """Newest first."""
        return [(entry, entry.verdict) for entry in reversed(self.history) if entry.verdict]

    def waiting(self) -> list[tuple[Entry, Verdict]]:
        """Each candidate that has waited since a champion was last chosen, newest first."""
        found: dict[str, tuple[Entry, Verdict]] = {}
        for entry in reversed(self.history):
            if entry.event in ("promoted", "rollback"):
                break
            if entry.verdict and not entry.verdict.final:
                found.setdefault(entry.verdict.weights, (entry, entry.verdict))
        return list(found.values())

    def verdict_on(self, candidate_id: str) -> Verdict:
        """The newest one."""
        for _, verdict in self.verdicts():
            if candidate_id in (verdict.candidate_id, verdict.weights):
                return verdict
        raise InputError(f"There is no candidate {candidate_id}. `rlpipe policies` names them.")

    def stands(self, entry: Entry) -> bool:
        """Whether a verdict still binds. Losing to a version since rolled back does not."""
        verdict = entry.verdict
        if verdict is None or not verdict.final:
            return False
        if entry.event == "promoted" or verdict.against is None:
            return True
        return not self.version(verdict.against).rolled_back
