"""A version's rewards in service, beside the baseline's and beside what validation promised."""

import math

import numpy as np
import pandas as pd

from rlpipe.config.control import ControlPipeline
from rlpipe.data import service_log as log
from rlpipe.data.arrays import Array, Flags
from rlpipe.data.service_log import Tags
from rlpipe.ingest.tables.covered import within
from rlpipe.ingest.tables.steps import kept, values_of
from rlpipe.serving.baseline import BATCHES, Spread, baseline_of, reward_formula, same_reward
from rlpipe.serving.record import Performance
from rlpipe.store.registry_records import Ledger, Version
from rlpipe.store.store import Store
from rlpipe.text import percent
from rlpipe.validation.statistics import Interval


def performance_of(
    steps: pd.DataFrame, tags: Tags, settings: ControlPipeline, store: Store, ledger: Ledger
) -> Performance | None:
    """The champion's, or until it has acted, that of the version which was in control last."""
    acting = steps[log.MODE] != log.SHADOW
    if (version := _subject(steps[acting], ledger)) is None:
        return None
    rules, number = settings.service.record, version.number
    probed = steps.reindex(columns=[log.TEST_STEP + tags.actions[0]]).notna().any(axis=1)
    rewards = _rewards(steps, tags, settings).mask(probed)  # Test steps are nobody's doing.
    own = acting & (steps[log.POLICY] == version.weights[:12]) & rewards.notna()
    own &= ~steps[log.REASON].str.startswith((log.HANDED_BACK_SINCE, log.NOT_APPLIED), na=False)
    own &= own[::-1].cumsum() <= rules.window
    watched = ~acting & rewards.notna() & ~_under_control(steps, acting)
    found = Performance(
        version=number,
        steps=own.sum(),
        handed_back=(steps[log.STATUS][own] != "ok").sum(),
        reason=f"Version {number} has {own.sum():,} steps with a reward, too few for a verdict.",
    )

    baseline = baseline_of([each.dataset for each in ledger.versions[:number]], settings, store)
    real, usual = rewards[own].to_numpy(), np.concatenate([baseline.rewards, rewards[watched]])
    enough = len(real) >= rules.min_steps, len(usual) >= rules.min_steps
    if baseline.returns is not None:
        found.measure = "return of an episode"
        real = _returns(steps, rewards, own)
        usual = np.concatenate([baseline.returns, _returns(steps, rewards, watched)])
    if not enough[0] or len(real) < BATCHES:
        return found
    found.real = float(real.mean())
    if not enough[1] or len(usual) < BATCHES:
        why = "has too short a record" if len(usual) else "has no log that data.reward can score"
        found.reason = f"Version {number} cannot be judged, as the baseline {why}."
        return found
    found.baseline = float(usual.mean())
    if version.improvement and same_reward(version.dataset, settings, store):
        found.promised = Interval(**version.improvement)
    gain = Spread.of(real).minus(Spread.of(usual))
    found.improvement = _as_share(gain, real, usual)
    return _judged(found, gain, rules.shortfall)


def _as_share(gain: Interval, real: Array, usual: Array) -> Interval | None:
    """Of the baseline's mean. Where all rewards have one sign, no bound lies beyond zero.

    The ratio of the means then gets Miettinen's interval, which holds 1 just when `gain` holds 0.
    """
    if not (mean := usual.mean()):
        return None
    sign, ratio = np.sign(mean), real.mean() / mean
    if (sign * np.append(real, usual) >= 0).all() and ratio > 0 and gain.mean:
        powers = {name: min(math.log(ratio) * bound / gain.mean, 50) for name, bound in gain}
        return Interval(**{name: sign * math.expm1(power) for name, power in powers.items()})
    return Interval(**{name: bound / abs(mean) for name, bound in gain})


def _judged(found: Performance, gain: Interval, shortfall: float) -> Performance:
    figures = ""
    if share := found.improvement:
        bounds = f"{percent(share.low)} to {percent(share.high)}"
        figures = f": its improvement is {percent(share.mean)} ({bounds})"
        if found.promised:
            figures += f", and validation promised {percent(found.promised.mean)}"
    least = found.promised.low - shortfall if found.promised else -math.inf
    if gain.high < 0:
        found.verdict, state = "worse", "is shown to be worse than the baseline"
    elif found.improvement and found.improvement.high < least:
        found.verdict, state = "short", "is shown to be worse than validation promised"
    elif gain.low > 0:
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
    if (data := settings.data) is None or (formula := reward_formula(settings)) is None:
        return steps[log.REWARD]
    rewards = values_of(formula, steps, tags)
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
