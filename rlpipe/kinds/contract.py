"""A simulator's check before any training, for what validation's comparisons rely on.

What would give a wrong score or a late stop is refused. What only adds noise gets a warning.
"""

import logging
import time
from contextlib import closing
from typing import Any

import numpy as np

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import Dataset
from rlpipe.envs import rollout
from rlpipe.envs.make import describe_env
from rlpipe.envs.pool import ONE_AT_A_TIME, EnvPool, SharedStateError
from rlpipe.envs.worker import ContractError, Step
from rlpipe.errors import EnvError, InputError
from rlpipe.training.history import limits_for
from rlpipe.validation.rollouts import variant_of

logger = logging.getLogger(__name__)

SEEDS = (70_001, 70_003)
_STEPS = 5
_SECONDS = 10
"""The longest that is spent to see an episode end."""
Episode = list[Step]


def check_simulator(settings: EpisodicPipeline, dataset: Dataset) -> None:
    """A real system is not touched."""
    env = settings.env
    if env is None or env.real:
        return
    for name, scenario in {"": None, **settings.validation.scenarios}.items():
        variant = variant_of(env, scenario) if scenario else env
        where = f"validation.scenarios.{name}: " if scenario else ""
        try:
            with closing(_Probe(settings, variant, dataset)) as probe:
                probe.check_episodes()
                if scenario is None:
                    probe.check_seeds_and_copies()
        except (InputError, EnvError) as error:
            broken = isinstance(error.__cause__, ContractError)
            if isinstance(error, EnvError) and not broken:
                if not env.restarts:
                    raise
                return  # It is known to fail now and then, so this says nothing.
            raise InputError(f"{where}{f'{error.__cause__}.' if broken else error}") from None


def most_steps(settings: EpisodicPipeline, episode_steps: int | None) -> int:
    """How many steps the check takes at most, given an episode's limit."""
    if settings.env is None or settings.env.real:
        return 0
    each = episode_steps or rollout.LONGEST_EPISODE
    each = 1 if episode_steps and not settings.validation.info else each
    # Two starts alone, three pairs, and one beside an idle copy.
    return each * (1 + len(settings.validation.scenarios)) + 9 * _STEPS


class _Probe:
    """It holds the log's first action, or one a little beside it, inside the pipeline's limits."""

    def __init__(self, settings: EpisodicPipeline, env: EnvSettings, dataset: Dataset) -> None:
        self._settings, self._env, self._dataset = settings, env, dataset
        self._facts, self._spaces = describe_env(env), dataset.spaces
        limits = limits_for(settings, dataset)
        self._limited = limits.action if limits else dataset.spaces.action
        strict = env.changed(restarts=0)
        self._pool = EnvPool(strict, self._spaces.observation, list(settings.validation.info))

    def close(self) -> None:
        self._pool.close()

    def check_episodes(self) -> None:
        """That steps have the right form, that episodes end, and that `info` has its keys."""
        env, log, keys = self._env, self._dataset, set(self._settings.validation.info)
        # Where an episode can reach a true end, only a good policy may get there.
        ends = log.terminated(log.episodes)
        endless = not self._facts.max_episode_steps and len(ends) > 0 and not ends.any()
        first = step = self._pool.reset({0: SEEDS[0]})[0]
        if first.mask is not None and self._spaces.action.kind == "mixed":
            raise InputError(
                f"{env.label} gives an `action_mask`, which is honoured only where the action is "
                "one `Discrete` choice. Join the choices into one, or leave the mask out."
            )
        deadline = time.monotonic() + _SECONDS
        for _ in range(rollout.LONGEST_EPISODE):
            step = self._pool.step({0: self._action(first, step)})[0]
            keys -= set(step.info or ())
            if step.done and keys:
                logger.warning(
                    "validation.info names %s, which a trial episode of %s never reported. "
                    "Validation fails if none of its episodes has.",
                    ", ".join(sorted(keys)),
                    env.label,
                )
            if step.done or not (endless or keys) or time.monotonic() > deadline:
                return
        if endless:
            raise rollout.endless_episode(env)

    def check_seeds_and_copies(self) -> None:
        settings, env = self._settings, self._env
        (alone,), (again,) = self._episodes(SEEDS[0]), self._episodes(SEEDS[0])
        repeats = _same(alone, again)
        if not repeats:
            logger.warning(
                "%s gave two different episodes for one seed and the same actions, so policies are "
                "not compared on the same episodes, and scores will not repeat. Have `reset` call "
                "`super().reset(seed=seed)` and restore all its state, and draw from "
                "`self.np_random`.",
                env.label,
            )
        finetune = settings.finetune
        side_by_side = env.eval_copies > 1 or bool(finetune and finetune.envs > 1)
        if not (side_by_side or (finetune and finetune.eval_interval)):
            return
        try:
            self._check_copies(alone if repeats else None)
        except SharedStateError as error:
            if side_by_side:
                raise
            logger.warning("The learning curve will disturb fine-tuning's episodes. %s", error)

    def _check_copies(self, alone: Episode | None) -> None:
        beside, other = self._episodes(*SEEDS)
        if alone is None:
            return
        if _same(alone, beside):
            if _same(alone, other) and self._spaces.action.kind == "continuous":
                logger.warning(
                    "%s began two different seeds' episodes alike. If all are the same, validation "
                    "rests on one episode. Draw the start from `self.np_random`.",
                    self._env.label,
                )
            return
        # A shared random generator carries over the other's seed and its draws, and nothing else.
        felt = [
            not _same(beside, self._episodes(*seeds, second=second)[0])
            for seeds, second in (
                (SEEDS, "otherwise"),
                (SEEDS, "idle"),
                (SEEDS[:1] * 2, "alike"),
            )
        ]
        if felt != [False, True, True]:
            raise SharedStateError(
                f"env: an episode in one copy of {self._env.label} changes an episode in another, "
                "so their returns would be wrong. Keep its state on the instance, and not in a "
                f"module, a class or a shared object. {ONE_AT_A_TIME}"
            )
        logger.warning(
            "Copies of %s seem to share only a random generator. Scores are then fair, but noisier "
            "than they need be. Draw from `self.np_random`.",
            self._env.label,
        )

    def _episodes(self, *seeds: int, second: str = "alike") -> list[Episode]:
        """The start of one from each seed. The second acts `alike` or `otherwise`, or is `idle`."""
        begun = self._pool.reset(dict(enumerate(seeds)))
        episodes = [[begun[worker]] for worker in range(len(seeds))]
        while len(episodes[0]) <= _STEPS and not any(each[-1].done for each in episodes):
            actions = {
                worker: self._action(each[0], each[-1], second == "otherwise" and worker > 0)
                for worker, each in enumerate(episodes[:1] if second == "idle" else episodes)
            }
            for worker, step in self._pool.step(actions).items():
                episodes[worker].append(step)
        return episodes

    def _action(self, first: Step, latest: Step, otherwise: bool = False) -> Any:
        action, log = self._spaces.action, self._dataset
        if action.kind == "joint" or (action.kind == "discrete" and not self._limited.remembers):
            allowed = [np.flatnonzero(mask) if mask.any() else [0] for mask in self._masks(latest)]
            wanted = np.array([each[-otherwise] for each in allowed], float) + action.start
            return action.for_env(self._limited.apply(wanted) - action.start)
        low, high = np.array([self._limited.low, self._limited.high])
        held = (
            log.table[0, log.layout.action] + action.start if len(log.table) else (low + high) / 2
        )
        held = held if first.position is None else action.from_env(first.position) + action.start
        held = self._limited.apply(held.astype(float))
        share = [1 if part.values else 0.25 for part in action.parts]
        move = (high - low) * share * np.where(held < (low + high) / 2, 1, -1)
        return action.for_env(self._limited.apply(held + otherwise * move, held) - action.start)

    def _masks(self, step: Step) -> list[Any]:
        """The allowed choices, for each agent of a team."""
        spaces = self._spaces
        if spaces.action.kind == "discrete":
            return [spaces.allowed(step.observation, step.mask)]
        parts = spaces.observation.parts
        values = np.split(step.observation, np.cumsum([part.size for part in parts]))
        return [v for v, part in zip(values, parts, strict=False) if part.path[-1] == "action_mask"]


def _same(one: Episode, other: Episode) -> bool:
    """As far as both went."""
    return all(
        np.allclose(
            [*a.observation, a.reward, a.done], [*b.observation, b.reward, b.done], 1e-6, 1e-9
        )
        for a, b in zip(one, other, strict=False)
    )
