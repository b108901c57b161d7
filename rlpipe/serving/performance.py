"""A version's rewards in service, beside the baseline's and beside what validation promised."""

import math
from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from rlpipe.config.control import ControlPipeline
from rlpipe.data import service_log as log
from rlpipe.data.arrays import Array, Flags
from rlpipe.data.dataset import Dataset
from rlpipe.data.service_log import Tags
from rlpipe.formulas.expression import Expression, quoted
from rlpipe.ingest.tables.covered import within
from rlpipe.ingest.tables.steps import kept, values_of
from rlpipe.serving.record import Performance
from rlpipe.store.documents import DamagedError
from rlpipe.store.registry_records import Ledger, Version
from rlpipe.store.store import Store
from rlpipe.validation.formatting import percent
from rlpipe.validation.gate.statistics import Interval

CONFIDENCE = 0.99
"""Of each bound. It is above the gate's, since every tick of a schedule looks again."""
BATCHES = 20


def performance_of(
    steps: pd.DataFrame, tags: Tags, settings: ControlPipeline, store: Store, ledger: Ledger
) -> Performance | None:
    """The champion's, or until it has acted, that of the version which was in control last."""
    acting = steps[log.MODE] != log.SHADOW
    if (version := _subject(steps[acting], ledger)) is None:
        return None
    rules, number = settings.service.record, version.number
    rewards = _rewards(steps, tags, settings)
    own = acting & (steps[log.POLICY] == version.weights[:12]) & rewards.notna()
    own &= own[::-1].cumsum() <= rules.window
    watched = ~acting & rewards.notna() & ~_under_control(steps, acting)
    found = Performance(
        version=number,
        steps=own.sum(),
        handed_back=(steps[log.STATUS][own] != "ok").sum(),
        reason=f"Version {number} has {own.sum():,} steps with a reward, too few for a verdict.",
    )

    first = _dataset(ledger.version(1), settings, store)
    logged = first.table[:, first.layout.reward] if first else np.zeros(0)
    real, usual = rewards[own].to_numpy(), np.concatenate([logged, rewards[watched]])
    enough = len(real) >= rules.min_steps, len(usual) >= rules.min_steps
    if first and settings.env and first.table[:, first.layout.terminated].any():
        # Where an episode can end, lasting longer is part of doing well.
        found.measure = "return of an episode"
        real = _returns(steps, rewards, own)
        usual = np.concatenate([first.episodes["return"], _returns(steps, rewards, watched)])
    if not enough[0] or len(real) < BATCHES:
        return found
    found.real = float(real.mean())
    if not enough[1] or len(usual) < BATCHES:
        found.reason = f"Version {number} cannot be judged, as the baseline has too short a record."
        return found
    found.baseline = float(usual.mean())
    if version.improvement and _same_reward(version, settings, store):
        found.promised = Interval(**version.improvement)
    return _judged(found, lead_of(real, usual), rules.shortfall)


def lead_of(real: Array, usual: Array) -> Interval:
    """The difference of the means, by batch means, since neighbouring steps are alike.

    A short record may have missed the plant's rare upsets, or met one, so its variance is pooled
    with the baseline's, and is never taken to be less.
    """
    own, theirs = (
        len(values) * np.var([*map(np.mean, np.array_split(values, BATCHES))], ddof=1) / BATCHES
        for values in (real, usual)
    )
    error = math.sqrt(max(math.sqrt(own * theirs), theirs) / len(real) + theirs / len(usual))
    lead, margin = real.mean() - usual.mean(), stdtrit(BATCHES - 1, CONFIDENCE) * error
    return Interval(mean=lead, low=lead - margin, high=lead + margin)


def _judged(found: Performance, lead: Interval, shortfall: float) -> Performance:
    figures = ""
    if scale := abs(found.baseline or 0):
        gain = found.improvement = Interval(**{name: value / scale for name, value in lead})
        figures = (
            f": its lead is {percent(gain.mean)} ({percent(gain.low)} to {percent(gain.high)})"
        )
        if found.promised:
            figures += f", and validation promised {percent(found.promised.mean)}"
    least = found.promised.low - shortfall if found.promised and scale else -math.inf
    if lead.high < 0:
        found.verdict, state = "worse", "is shown to be worse than the baseline"
    elif found.improvement and found.improvement.high < least:
        found.verdict, state = "short", "is shown to be worse than validation promised"
    elif lead.low > 0:
        found.verdict, state = "better", "is shown to be better than the baseline"
    else:
        found.verdict, state = "level", "is not shown to differ from the baseline"
    found.reason = f"In {found.steps:,} steps of service, version {found.version} {state}{figures}."
    return found


def _subject(acted: pd.DataFrame, ledger: Ledger) -> Version | None:
    known = {version.weights[:12]: version for version in ledger.versions}
    policies = [policy for policy in acted[log.POLICY][::-1].unique() if policy in known]
    if ledger.reigning and ledger.reigning.weights[:12] in policies:
        return ledger.reigning
    return known[policies[0]] if policies else None


def _rewards(steps: pd.DataFrame, tags: Tags, settings: ControlPipeline) -> "pd.Series[float]":
    """As ingest would work them out. NaN where a step has none."""
    if (data := settings.data) is None:
        return steps[log.REWARD]
    column = quoted((data.columns.reward or ["reward"])[0])
    rewards = values_of(Expression(data.reward or column, "data.reward"), steps, tags)
    return (rewards if data.reward else steps[log.REWARD].fillna(rewards)).where(
        kept(steps, tags, data)
    )


def _under_control(steps: pd.DataFrame, acting: "pd.Series[bool]") -> Flags:
    """What a second connector watches there is not the baseline's doing."""
    times = steps[log.TIME].astype("int64")
    runs = (acting != acting.groupby(steps[log.EPISODE]).shift()).groupby(steps[log.EPISODE])
    keys = [steps[log.UNIT], steps[log.EPISODE], runs.cumsum()]
    spans = times[acting].groupby([key[acting] for key in keys]).agg(["min", "max"])
    under = np.zeros(len(steps), bool)
    watched = steps[~acting].groupby(log.UNIT).groups
    for unit in watched.keys() & set(spans.index.get_level_values(0)):
        rows = watched[unit]
        under[rows] = within(times[rows].to_numpy(), *spans.loc[[unit]].to_numpy().T)
    return under


def _returns(steps: pd.DataFrame, rewards: "pd.Series[float]", chosen: "pd.Series[bool]") -> Array:
    """Of the episodes that are over, and that lie among the chosen rows from their start."""
    episodes, own = steps[log.EPISODE], steps[chosen].groupby(log.EPISODE, sort=False)
    latest = episodes.groupby(steps[log.UNIT]).last()
    over = (own[log.TERMINATED].max() > 0) | ~own.size().index.isin(latest)
    returns = rewards[chosen].groupby(episodes[chosen], sort=False).sum()
    return returns[over & (own[log.STEP].min() == 0)].to_numpy()


def _same_reward(version: Version, settings: ControlPipeline, store: Store) -> bool:
    with suppress(DamagedError):
        if manifest := store.manifest(version.dataset):
            then = (manifest.settings.get("data") or {}).get("reward")
            return bool(then == (settings.data and settings.data.reward))
    return False


def _dataset(version: Version, settings: ControlPipeline, store: Store) -> Dataset | None:
    """Only the first version's is sure to hold no champion's steps."""
    artifact = store.get(version.dataset) if _same_reward(version, settings, store) else None
    return Dataset(artifact.path) if artifact else None
