"""Where a shadow's proposals differ from what the plant's own controller did."""

import numpy as np
import pandas as pd

from rlpipe.data import service_log as log
from rlpipe.data.service_log import Tags
from rlpipe.serving.record import Band, Disagreement, Shadow

_BANDS_SHOWN = 3
_MOST_CHOICES = 20
_TREND_STEPS = 120


def shadow_of(steps: pd.DataFrame, tags: Tags) -> Shadow | None:
    """For the policy that was a shadow last."""
    both = [*tags.actions, *(log.PROPOSED + name for name in tags.actions)]
    watched = steps[steps[log.MODE] == log.SHADOW].dropna(subset=[*both, *tags.readings])
    if log.BLOCK in watched:  # A trial says more.
        watched = watched[watched[log.BLOCK].isna()]
    if watched.empty:
        return None
    last = watched.iloc[-1]
    watched = watched[watched[log.POLICY] == last[log.POLICY]]
    named = pd.notna(last[log.VERSION])
    return Shadow(
        policy=f"version {last[log.VERSION]:.0f}" if named else f"candidate {last[log.POLICY]}",
        steps=len(watched),
        actions=[_compare(watched, action, tags) for action in tags.actions],
    )


def _compare(steps: pd.DataFrame, action: str, tags: Tags) -> Disagreement:
    # An amount is a whole number only by chance or at its bounds, or else it has many values.
    values = np.unique(steps[[action, log.PROPOSED + action]])
    discrete = len(values) <= _MOST_CHOICES and bool((values % 1 == 0).all())
    difference = steps[log.PROPOSED + action] - steps[action]
    apart = (difference != 0).astype(float) if discrete else difference.abs()
    worst = steps.iloc[int(np.argmax(apart))]
    own = steps[steps[log.EPISODE] == worst[log.EPISODE]]
    around = own[(own[log.STEP] - worst[log.STEP]).abs() <= _TREND_STEPS / 2]
    bands = []
    for name in tags.readings:
        if steps[name].nunique() > 1:
            fifths = np.ceil(5 * steps[name].rank(method="max", pct=True))
            inside = fifths == apart.groupby(fifths).mean().idxmax()
            band = Band(
                reading=name,
                low=steps[name][inside].min(),
                high=steps[name][inside].max(),
                apart=apart[inside].mean(),
                bias=difference[inside].mean(),
            )
            bands.append(band)
    return Disagreement(
        action=action,
        discrete=discrete,
        apart=apart.mean(),
        bias=difference.mean(),
        most=apart.max(),
        when=f"{worst[log.TIME]:%Y-%m-%d %H:%M:%S} UTC",
        bands=sorted(bands, key=lambda band: -band.apart)[:_BANDS_SHOWN],
        applied=around[action].tolist(),
        proposed=around[log.PROPOSED + action].tolist(),
    )
