"""The rounds of a validation, and who plays in each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, Protocol

from rlpipe.progress import Progress, silent
from rlpipe.validation.evidence import CHAMPION, Evidence, Method, Round, Sample

Purpose = Literal["selection", "test", "confirmation"]


class Evaluator(Protocol):
    """How one kind of task scores a policy. The cases depend on the purpose, not the policy."""

    @property
    def method(self) -> Method: ...

    @property
    def scenarios(self) -> Sequence[str]: ...

    def logged(self) -> list[float]: ...

    def score(
        self, policy: Path, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample: ...


def hold_trial(
    evaluator: Evaluator,
    candidates: Mapping[str, Path],
    champion: Path | None,
    progress: Progress = silent,
) -> Evidence:
    """Choose a candidate on one set of cases, then measure it on others. A tie takes the first."""
    rival = {} if champion is None else {CHAMPION: champion}
    choosing = candidates if len(candidates) > 1 else {}
    finals = len(evaluator.scenarios) + len(rival)
    samples = len(choosing) + len(candidates) + len(rival) + finals * (1 + len(rival))
    finished = 0

    def play(policies: Mapping[str, Path], purpose: Purpose, scenario: str | None = None) -> Round:
        nonlocal finished
        scores: dict[Path, Sample] = {}
        for name, path in policies.items():
            if path not in scores:
                part = _part_of(progress, finished, samples, f"{scenario or purpose}: {name}")
                scores[path] = evaluator.score(path, purpose, scenario, part)
            finished += 1
        return {name: scores[path] for name, path in policies.items()}

    selection = play(choosing, "selection")
    chosen = max(candidates, key=lambda name: fmean(selection[name].values) if selection else 0)
    finalists = {chosen: candidates[chosen], **rival}
    return Evidence(
        method=evaluator.method,
        candidate=chosen,
        selection=selection,
        test=play({**candidates, **rival}, "test"),
        confirmation=play(finalists, "confirmation") if rival else {},
        scenarios={name: play(finalists, "test", name) for name in evaluator.scenarios},
        logged=evaluator.logged(),
    )


def _part_of(progress: Progress, index: int, parts: int, label: str) -> Progress:
    def report(task: str, done: int, total: int, note: str = "") -> None:
        progress(task, index * total + done, parts * total, label)

    return report
