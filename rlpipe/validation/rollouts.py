"""Scoring a policy by its episodes in the environment."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.env import EnvSettings
from rlpipe.config.validation import ScenarioSettings
from rlpipe.data.dataset import Layout
from rlpipe.envs.rollout import EpisodeResult, run_episodes
from rlpipe.envs.worker import Step
from rlpipe.errors import EnvError, InputError
from rlpipe.policy.header import Header, read_header
from rlpipe.progress import Progress
from rlpipe.seeds import derive_seed
from rlpipe.spaces.specs import Floats, Spaces
from rlpipe.validation.evidence import Overrides, Sample
from rlpipe.validation.limits import excursions, limits_of, share_at_bounds
from rlpipe.validation.own_controller import OwnController, controller_of
from rlpipe.validation.plant import PlantView
from rlpipe.validation.rounds import PURPOSES, Contender, Evaluator, Purpose
from rlpipe.validation.traces import Comparison, Traces, setpoints_of

_KEPT, _WIDEST_KEPT = 200, 500


def reset_seeds(source: str, purpose: Purpose, episodes: int) -> list[int]:
    """Odd numbers below 2**31. No two purposes share one, and more episodes only add to them."""
    seeds: dict[int, None] = {}
    for index in count():
        if len(seeds) == episodes:
            break
        drawn = derive_seed(source, purpose, index) % 2**28
        seeds[8 * drawn + 2 * PURPOSES.index(purpose) + 1] = None
    return list(seeds)


def variant_of(env: EnvSettings, scenario: ScenarioSettings) -> EnvSettings:
    return env.changed(kwargs=env.kwargs | scenario.kwargs)


class StepRecorder:
    """A hook for `run_episodes`. Each step is kept as a dataset's row up to its reward."""

    def __init__(self, spaces: Spaces, whole: bool) -> None:
        self._spaces, self.layout, self._whole = spaces, Layout.of(spaces), whole
        self._episodes: defaultdict[int, list[Floats]] = defaultdict(list)
        self._some: list[Floats] = []
        self._seen, self._random = 0, random.Random(0)

    def __call__(
        self, episode: int, at: int, observation: Floats, action: Floats, step: Step
    ) -> None:
        # Reservoir sampling: each step is as likely as any other to be among those kept.
        self._seen += 1
        place = len(self._some) if self._seen <= _KEPT else self._random.randrange(self._seen)
        if place >= _KEPT and not self._whole:
            return
        stored = self._spaces.observation.columns  # Pixels stand where a key would, and are unused.
        row = np.concatenate(
            [observation[:stored], step.observation[:stored], action, [step.reward]], dtype="f4"
        )
        if place < _KEPT:
            self._some[place : place + 1] = [row]
        if self._whole:
            self._episodes[episode][at:] = [row]  # An episode that crashed begins again.

    def some(self) -> Floats:
        return np.stack(self._some)

    def traces(self) -> Traces:
        layout, longest = self.layout, max(map(len, self._episodes.values()))
        rows = np.full((len(self._episodes), longest, layout.reward + 1), np.nan, np.float32)
        for episode, steps in self._episodes.items():
            rows[episode, : len(steps)] = steps
        readings, actions = rows[..., layout.next_observation], rows[..., layout.action]
        return Traces(readings, actions, rows[..., layout.reward])


class Rollouts(Evaluator):
    def __init__(
        self, settings: EpisodicPipeline, spaces: Spaces, source: str, load: Callable[[Path], Any]
    ) -> None:
        """The reset seeds derive from `source`."""
        assert settings.env is not None
        self._settings, self._env, self._validation = settings, settings.env, settings.validation
        self._spaces, self._source, self._load = spaces, source, load
        self._limits, self.scenarios = limits_of(settings), list(settings.validation.scenarios)
        self._is_plant = bool(self._limits) or settings.learns_simulator
        self._tested: dict[Contender, Traces] = {}

    def score(
        self, policy: Contender, purpose: Purpose, scenario: str | None, progress: Progress
    ) -> Sample:
        from rlpipe.training.compute.plan import threads

        validation, env, finished = self._validation, self._env, count(1)
        if scenario is not None:
            env = variant_of(env, validation.scenarios[scenario])
        assert not isinstance(policy, str)
        if isinstance(policy, OwnController):  # A plain function may keep its state in its module.
            env = env.changed(eval_copies=1)
        steps = StepRecorder(self._spaces, whole=self._is_plant)

        def on_step(episode: int, at: int, seen: Floats, action: Floats, step: Step) -> None:
            steps(episode, at, seen, action, step)
            if step.done:
                progress("validate", next(finished), validation.episodes)

        # A few rows gain nothing from more threads, which on a busy machine wait for each other.
        with threads(1):
            episodes = run_episodes(
                controller_of(policy, self._settings, self._spaces, self._load),
                self._spaces,
                env,
                reset_seeds(self._source, purpose, validation.episodes),
                info_keys=list(validation.info),
                on_step=on_step,
            )
        sample = Sample(
            values=[episode.total for episode in episodes],
            info={key: self._info_values(episodes, key) for key in validation.info},
            terminated=[episode.terminated for episode in episodes],
            at_bounds=share_at_bounds(self._spaces, steps.some()[:, steps.layout.action]),
            rewards=[episode.rewards for episode in episodes],
        )
        if overridden := sum(episode.overrides for episode in episodes):
            sample.overrides = Overrides(count=overridden, steps=sum(map(len, sample.rewards)))
        reported = (purpose, scenario) == ("test", None)
        seen = self._spaces.observation
        if reported and seen.size <= _WIDEST_KEPT and not seen.images:
            sample.steps = steps.some().tolist()
        if self._is_plant:
            traces = steps.traces()
            sample.excursions = excursions(self._spaces, self._limits, traces.readings)
            if reported:
                self._tested[policy] = traces
        return sample

    def view(self, finalists: Mapping[str, Contender]) -> PlantView | None:
        if not self._is_plant:
            return None
        traces = {name: self._tested[contender] for name, contender in finalists.items()}
        candidate = next(iter(finalists.values()))
        history = read_header(candidate, Header).history if isinstance(candidate, Path) else None
        setpoints = setpoints_of(history.pairs if history else ())
        comparison = Comparison(self._spaces, traces, self._limits, setpoints)
        return PlantView(figures=comparison.figures(), stretches=comparison.stretches())

    def _info_values(self, episodes: Sequence[EpisodeResult], key: str) -> list[float]:
        """An episode that never reports the key counts as 0."""
        summed, label = self._validation.info[key] == "sum", self._env.label
        infos = [each.info_sum if summed else each.info for each in episodes]
        if not any(key in info for info in infos):
            raise InputError(
                f"validation.info names {key!r}, but no step of {label} had that key in its "
                "`info`. Correct the name, or have the environment report it at every step."
            )
        values = [info.get(key, 0.0) for info in infos]
        if not all(map(math.isfinite, values)):
            raise EnvError(f"{label} reported a value of {key!r} that is not finite.")
        return values
