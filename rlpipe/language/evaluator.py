"""Scoring a language model by its answers to held-out prompts."""

from collections.abc import Iterator
from pathlib import Path

from rlpipe.config.language import LanguagePipeline
from rlpipe.errors import InputError
from rlpipe.language.corpus import Line, prompts_for
from rlpipe.language.model import load_model
from rlpipe.language.reward import Reward
from rlpipe.language.tokens import BATCH, LanguagePolicy
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.training.compute.plan import plan_for_a_model
from rlpipe.validation.evidence import Sample
from rlpipe.validation.rounds import Contender, Evaluator, Purpose


def some_of(prompts: list[Line], most: int, source: object) -> list[Line]:
    return sorted(prompts, key=lambda line: derive_seed(source, line.prompt))[:most]


def judged(policy: LanguagePolicy, cases: list[Line], reward: Reward) -> Iterator[dict[str, float]]:
    for start in range(0, len(cases), BATCH):
        lines = cases[start : start + BATCH]
        yield from map(reward, lines, policy.answers([line.prompt for line in lines]))


class HeldOutPrompts(Evaluator):
    def __init__(self, settings: LanguagePipeline, lines: list[Line], source: str) -> None:
        self._settings, self._lines, self._source = settings, lines, source
        self.scenarios = list(settings.validation.scenarios)

    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        assert isinstance(policy, Path)
        settings, validation = self._settings, self._settings.validation
        prompts = prompts_for(purpose, self._lines, settings.holdout)
        cases = some_of(prompts, validation.episodes, self._source)
        reward = Reward(settings.env, validation.scenarios[scenario].kwargs if scenario else None)
        model = load_model(policy, max_new_tokens=settings.env.max_new_tokens)
        model.network.to(plan_for_a_model(settings.runtime, None).device)
        scores = []
        for score in judged(LanguagePolicy(model), cases, reward):
            scores.append(score)
            progress("validate", len(scores), len(cases))
        for key in validation.info:
            if not any(key in score for score in scores):
                raise InputError(f"validation.info names {key!r}, but env.reward never gave it.")
        return Sample(
            values=[score["reward"] for score in scores],
            info={key: [score.get(key, 0.0) for score in scores] for key in validation.info},
        )
