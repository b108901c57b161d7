"""Hindsight relabelling (Andrychowicz and others, 2017): what was reached becomes the goal."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlpipe.config.data import DataSettings
from rlpipe.config.env import EnvSettings
from rlpipe.data.dataset import Dataset, Layout
from rlpipe.envs.make import make_env
from rlpipe.formulas.columns import entries_named
from rlpipe.formulas.expression import Expression, Variable
from rlpipe.plant.roles import find_roles
from rlpipe.spaces.specs import Floats, Spaces, reading_names
from rlpipe.training.job import AnyJob

logger = logging.getLogger(__name__)

_CHECKED_ROWS, _LEAST_AGREEMENT = 10_000, 0.99


class Goals(NamedTuple):
    achieved: list[int]
    desired: list[int]
    """Entries of an observation, in pairs."""
    score: Callable[[Floats], Floats]
    """For a table's rows, the part of each reward that depends on the goal."""


def find_goals(job: AnyJob) -> Goals | None:
    """Those that the environment can score, or else the reward formula."""
    header, data, env = job.agent.header, job.pipeline.data, job.pipeline.env
    if header.kind != "control" or header.history or job.pipeline.learns_simulator:
        return None
    goals = _of_env(env, header.spaces, job.dataset) if env else None
    if goals is None and data and data.reward and job.dataset:
        return _of_formula(data, job.dataset)
    return goals


def _of_env(settings: EnvSettings, spaces: Spaces, log: Dataset | None) -> Goals | None:
    """As Gymnasium-Robotics' `GoalEnv` has them."""
    layout, parts = Layout.of(spaces), spaces.observation.parts
    owners = np.repeat([part.label for part in parts], [part.size for part in parts])
    achieved, desired = (
        np.flatnonzero(owners == key).tolist() for key in ("achieved_goal", "desired_goal")
    )
    if not achieved or len(achieved) != len(desired):
        return None
    with closing(make_env(settings)) as env:
        if not env.has_wrapper_attr("compute_reward"):
            return None
        compute_reward = env.get_wrapper_attr("compute_reward")

    def score(rows: Floats) -> Floats:
        reached, wanted = rows[:, layout.next_observation], rows[:, layout.observation]
        rewards = compute_reward(reached[:, achieved], wanted[:, desired], {})
        return np.asarray(rewards, np.float32).reshape(len(rows))

    if fault := _fault_of(score, settings, layout, log):
        logger.warning("Goals are not relabelled in hindsight, since `compute_reward` %s.", fault)
        return None
    return Goals(achieved, desired, score)


def _fault_of(
    score: Callable[[Floats], Floats], settings: EnvSettings, layout: Layout, log: Dataset | None
) -> str | None:
    if settings.frame_skip > 1 or settings.reward_weights:
        return "knows nothing of `env.frame_skip` and `env.reward_weights`"
    rows = np.zeros((2, layout.width), np.float32)
    rows = np.array(log.table[:: len(log.table) // _CHECKED_ROWS + 1]) if log else rows
    try:
        agrees = np.isclose(score(rows), rows[:, layout.reward], rtol=1e-3, atol=1e-4).mean()
    except Exception as error:
        return f"cannot score a batch of goals with an empty `info` ({error!r})"
    if log and agrees < _LEAST_AGREEMENT:
        return f"gives the logged reward on only {agrees:.0%} of the steps"
    return None


def _of_formula(data: DataSettings, log: Dataset) -> Goals | None:
    """The goals are the setpoints. Every term that reads one must read only the step itself."""
    roles, layout, action = find_roles(data, log), log.layout, log.spaces.action
    pairs = {p.setpoint: p.reading for p in roles.pairs if p.setpoint in roles.setpoints}
    names = reading_names(log.spaces.observation)

    def column(variable: Variable, shift: int) -> int | None:
        starts: dict[int, int] = {0: layout.observation.start, 1: layout.next_observation.start}
        if len(found := entries_named(variable.name, names)) == 1 and shift in starts:
            return starts[shift] + found[0]
        found = entries_named(variable.name, action.labels)
        is_value = len(found) == 1 and shift == 0 and not action.start
        return int(layout.action.start) + found[0] if is_value else None

    terms = [
        term
        for term in Expression(data.reward or "0", "data.reward").terms()
        if any(column(variable, 0) in pairs for variable in term.variables)
    ]
    columns = {read: column(*read) for term in terms for read in term.reads}
    if not terms or None in columns.values() or any(each.text for each, _ in columns):
        return None

    def score(rows: Floats) -> Floats:
        values = [term.value(lambda *read: rows[:, columns[read]]) for term in terms]
        return np.asarray(sum(values), np.float32)

    return Goals(list(pairs.values()), [entry for entry in pairs if entry is not None], score)


class Hindsight:
    """Gives a share of the drawn steps a goal that their episode went on to reach."""

    def __init__(self, goals: Goals, layout: Layout, share: float, steps: int) -> None:
        self._goals, self._layout, self._share, self._steps = goals, layout, share, steps
        self._ends = 0, np.empty(0, np.int64)

    def __call__(
        self, table: Tensor, rows: Tensor, stride: int, seed: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """A table with a short episode for each of `rows`, and the rows at which those begin."""
        layout, goals = self._layout, self._goals
        random, first = np.random.default_rng([*seed, 2]), rows.cpu().numpy()
        left = (self._last_rows(table, first, stride) - first) // stride
        ahead = np.minimum(np.arange(self._steps), left[:, None])
        later = (random.random(len(first)) * (left + 1)).astype(np.int64)
        steps, reached = (
            table[torch.from_numpy(first[:, None] + stride * offsets)].cpu().numpy()
            for offsets in (ahead, later[:, None])
        )
        steps[..., layout.last] = ahead == ahead[:, -1:]
        # A true end may be due to the goal itself, so such steps keep theirs.
        chosen = (random.random(len(first)) < self._share) & ~steps[..., layout.terminated].any(1)
        old = steps[chosen]
        new, goal = old.copy(), reached[chosen][..., layout.next_observation][..., goals.achieved]
        for side in (layout.observation, layout.next_observation):
            new[..., side][..., goals.desired] = goal
        if chosen.any():
            before, after = (goals.score(each.reshape(-1, table.shape[1])) for each in (old, new))
            new[..., layout.reward] += (after - before).reshape(len(new), -1)
            steps[chosen] = new
        starts = torch.arange(len(first), device=table.device) * self._steps
        return torch.from_numpy(steps).flatten(0, 1).to(table.device), starts

    def _last_rows(self, table: Tensor, rows: NDArray[np.int64], stride: int) -> NDArray[np.int64]:
        """Where each row's episode ends, or has come to."""
        size = len(table)
        if self._ends[0] != size:
            flagged = table[:, self._layout.last].nonzero()[:, 0].cpu().numpy()
            ends = np.concatenate([flagged, np.arange(max(size - stride, 0), size)])
            self._ends = size, np.sort(ends % stride * size + ends)  # by copy, and then by row
        keys = self._ends[1]
        return keys[np.searchsorted(keys, rows % stride * size + rows)] % size
