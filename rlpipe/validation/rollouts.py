"""Scoring a policy by playing it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlpipe.config.env import EnvSettings
from rlpipe.config.validation import ScenarioSettings
from rlpipe.errors import EnvError, InputError
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.validation.evidence import Method, Sample
from rlpipe.validation.trial import Purpose

if TYPE_CHECKING:
    from rlpipe.envs.rollout import Acts, Played

_PURPOSES: tuple[Purpose, ...] = ("selection", "test", "confirmation")


def reset_seeds(source: str, purpose: Purpose, episodes: int) -> list[int]:
    """Odd numbers below 2**31. No two purposes share one, and more episodes only add to them."""
    seeds: dict[int, None] = {}
    for index in count():
        if len(seeds) == episodes:
            break
        drawn = derive_seed(source, purpose, index) % 2**28
        seeds[8 * drawn + 2 * _PURPOSES.index(purpose) + 1] = None
    return list(seeds)


def variant_of(env: EnvSettings, scenario: ScenarioSettings) -> EnvSettings:
    return env.model_copy(update={"kwargs": env.kwargs | scenario.kwargs})


@dataclass(frozen=True)
class Rollouts:
    env: EnvSettings
    variants: Mapping[str, ScenarioSettings]
    episodes: int
    info: Mapping[str, str]
    source: str
    """What the reset seeds derive from."""
    load: Callable[[Path], "Acts"]
    method: Method = "rollout"

    @property
    def scenarios(self) -> Sequence[str]:
        return list(self.variants)

    def logged(self) -> list[float]:
        return []

    def score(
        self, policy: Path, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        from rlpipe.envs.rollout import play
        from rlpipe.training.compute.plan import threads

        finished = count(1)

        def advance(*_: Any) -> None:
            progress("validate", next(finished), self.episodes)

        # A few rows gain nothing from more threads, which on a busy machine wait for each other.
        with threads(1):
            played = play(
                self.load(policy),
                self.env if scenario is None else variant_of(self.env, self.variants[scenario]),
                reset_seeds(self.source, purpose, self.episodes),
                info_keys=list(self.info),
                on_episode=advance,
            )
        return Sample(
            values=[episode.total for episode in played],
            info={key: self._info_values(played, key) for key in self.info},
        )

    def _info_values(self, played: Sequence["Played"], key: str) -> list[float]:
        """An episode that never reports the key counts as 0."""
        infos = [each.info_sum if self.info[key] == "sum" else each.info for each in played]
        if not any(key in info for info in infos):
            raise InputError(
                f"validation.info names {key!r}, but no step of {self.env.label} had that key in "
                "its `info`. Correct the name, or have the environment report it at every step."
            )
        values = [info.get(key, 0.0) for info in infos]
        if not all(map(math.isfinite, values)):
            raise EnvError(f"{self.env.label} reported a value of {key!r} that is not finite.")
        return values
