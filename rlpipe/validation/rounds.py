"""The rounds of a validation, and who is scored in each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Final, Literal, get_args

from rlpipe.errors import DivergenceError, InputError
from rlpipe.progress import Progress, silent
from rlpipe.validation.evidence import CHAMPION, PID, ChangedPlant, Evidence, Method, Round, Sample
from rlpipe.validation.own_controller import OwnController
from rlpipe.validation.plant import PlantView

Purpose = Literal["selection", "test", "confirmation"]
PURPOSES: tuple[Purpose, ...] = get_args(Purpose)
LOG: Final = "log"
Contender = Path | OwnController | Literal["log"]
"""A checkpoint, the user's own controller, or the controller that wrote the log.

Only an estimator is asked to score the last, since no environment can roll it out.
"""


class Evaluator(ABC):
    """How one kind of task scores a policy."""

    method: Method = "rollout"
    """An estimator is given the name that the pipeline file calls it by."""
    scenarios: Sequence[str] = ()

    @abstractmethod
    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        """A value for each case. The cases depend on the purpose, and never on the policy."""

    def choose(self, candidates: Mapping[str, Contender], selection: Round) -> str:
        """A tie takes the first."""
        return max(candidates, key=lambda name: fmean(selection[name].values))

    def logged(self) -> list[float]:
        """What the log itself earned in the test's cases, if that can be told."""
        return []

    def changed(self, policy: Contender) -> list[ChangedPlant]:
        """How it fares with more gain and more dead time, if that can be told."""
        return []

    def view(self, finalists: Mapping[str, Contender]) -> PlantView | None:
        """How they ran the plant in the test, if it is one. The candidate comes first."""
        return None


def run_rounds(
    evaluator: Evaluator,
    candidates: Mapping[str, Contender],
    rivals: Mapping[str, Contender],
    progress: Progress = silent,
    *,
    confirm: bool = False,
    test: bool = True,
) -> Evidence:
    """Choose a candidate on one set of cases, then measure it on others.

    A second test is held against a champion, and with `confirm` even where there is none.
    Without `test`, the selection round's scores take its place, and its cases stay unseen.
    """
    confirm = confirm or CHAMPION in rivals
    samples = samples_in(len(candidates), len(rivals), len(evaluator.scenarios), confirm)
    samples, finished = samples if test else len(candidates) + len(rivals), 0

    def scored(
        contenders: Mapping[str, Contender], purpose: Purpose, scenario: str | None = None
    ) -> Round:
        nonlocal finished
        scores: Round = {}
        for name, contender in contenders.items():
            twin = next((other for other in scores if contenders[other] == contender), None)
            part = _part_of(progress, finished, samples, f"{scenario or purpose}: {name}")
            scores[name] = (
                scores[twin] if twin else evaluator.score(contender, purpose, scenario, part)
            )
            finished += 1
        _check(scores, evaluator.method)
        return scores

    choosing = candidates if len(set(candidates.values())) > 1 else {}
    selection = scored(choosing if test else {**candidates, **rivals}, "selection")
    chosen = evaluator.choose(choosing, selection) if choosing else next(iter(candidates))
    if not test:
        return Evidence(method=evaluator.method, candidate=chosen, test=selection)
    finalists = {chosen: candidates[chosen], **rivals}
    tested = scored({**candidates, **rivals}, "test")
    shown = finalists | {name: each for name, each in candidates.items() if name == PID}
    for name, contender in shown.items():
        tested[name].changed = evaluator.changed(contender)
    return Evidence(
        method=evaluator.method,
        candidate=chosen,
        selection=selection,
        test=tested,
        confirmation=scored(finalists, "confirmation") if confirm else {},
        scenarios={name: scored(finalists, "test", name) for name in evaluator.scenarios},
        logged=evaluator.logged(),
        plant=evaluator.view(shown),
    )


def _check(scores: Round, method: Method) -> None:
    """An estimator may be the user's own."""
    for name, sample in scores.items():
        if not (isinstance(sample, Sample) and sample.values):
            raise InputError(f"{method} gave no Sample with values for the {name} policy.")
        if not all(map(math.isfinite, [*sample.values, sample.error])):
            raise DivergenceError(f"{method} gave the {name} policy a score that is not finite.")
    if len({len(sample.values) for sample in scores.values()}) > 1:
        raise InputError(f"{method} must score every policy of a round on the same cases.")


def samples_in(candidates: int, rivals: int, scenarios: int, confirm: bool) -> int:
    """How many times a contest scores a policy."""
    selection = candidates if candidates > 1 else 0
    return selection + candidates + rivals + (scenarios + confirm) * (1 + rivals)


def _part_of(progress: Progress, index: int, parts: int, label: str) -> Progress:
    def report(task: str, done: int, total: int, note: str = "") -> None:
        progress(task, index * total + done, parts * total, label)

    return report
