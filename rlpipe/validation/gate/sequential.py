"""Intervals for a randomised trial that hold however often one looks.

They are the confidence sequences of Lindon, Ham, Tingley and Bojinov ("Anytime-valid linear models
and regression adjusted causal inference in randomized experiments"), for the differences within
pairs of blocks.
"""

import math

import numpy as np

from rlpipe.validation.statistics import Interval, Values

ERROR_RATE = 0.05
"""The chance that an interval ever misses, on either side."""
FEWEST_PAIRS = 6
_PRIOR = 0.5
"""The precision of the mixture over effects, in pairs. Any value is valid."""


class PairedEffect:
    """A regression of each pair's difference on its difference in covariates.

    Chance alone gave a pair's blocks to their sides, so that has a mean of zero, and the intercept
    is the effect whether or not the regression is right.
    """

    def __init__(self, covariates: Values) -> None:
        """`(pairs, covariates)`, the candidate's block less the other, best covariate first."""
        pairs, sizes = len(covariates), abs(covariates).max(0)
        varying = covariates[:, sizes > 1e-9] / sizes[sizes > 1e-9]
        design = np.c_[np.ones(pairs), varying[:, : pairs // FEWEST_PAIRS]]
        self._design, self._inverse = design, np.linalg.pinv(design, 1e-6)
        leverage = np.einsum("ij,ji->i", design, self._inverse)
        self._weights = weights = self._inverse[0]
        self._scale = weights / np.sqrt(np.maximum(1 - leverage, 1e-6))  # HC2
        self._critical = _critical(1 / (weights @ weights), pairs - round(leverage.sum()))

    def mean(self, values: Values) -> float:
        return float(self._weights @ values)

    def interval(self, differences: Values) -> Interval:
        mean = self.mean(differences)
        margin = self._critical * float(np.linalg.norm(self._errors(differences)))
        return Interval(mean=mean, low=mean - margin, high=mean + margin)

    def share(self, differences: Values, baseline: Values) -> Interval | None:
        """Of the baseline's size, by Fieller's method where that is bounded."""
        gain, size = self.interval(differences), self.mean(baseline)
        if not size or math.isinf(self._critical):
            return None
        top, bottom = (self._critical * self._errors(each) for each in (differences, baseline))
        bottom, size = bottom * np.sign(size), abs(size)
        a = size**2 - bottom @ bottom
        b = gain.mean * size - top @ bottom
        c = gain.mean**2 - top @ top
        if a <= 0:
            return Interval(**{name: bound / size for name, bound in gain})
        root = math.sqrt(max(b**2 - a * c, 0))
        return Interval(mean=gain.mean / size, low=(b - root) / a, high=(b + root) / a)

    def _errors(self, values: Values) -> Values:
        return np.asarray(self._scale * (values - self._design @ (self._inverse @ values)))


def _critical(information: float, freedom: int) -> float:
    """The t statistic at which the mixture's likelihood ratio reaches `1 / ERROR_RATE`."""
    prior_share = _PRIOR / (_PRIOR + information)
    level = (prior_share * ERROR_RATE**2) ** (1 / (freedom + 1))
    if level <= prior_share:
        return math.inf
    return math.sqrt(freedom * (1 - level) / (level - prior_share))
