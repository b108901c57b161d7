"""Settings of validation and the gate that cannot apply, to be said before any training."""

import logging
from pathlib import Path

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.validation.estimators.methods import FQE, ROLLOUT, method_of
from rlpipe.validation.gate.baseline import Baseline
from rlpipe.validation.gate.logged import logged_returns
from rlpipe.validation.gate.verdict import UNRELIABLE
from rlpipe.validation.limits import limited_readings, limits_of

logger = logging.getLogger(__name__)

_IDLE = "%s will not apply: %s."


def warn_of_idle_settings(settings: PipelineSettings) -> None:
    gate, validation = settings.gate, settings.validation
    if method_of(settings) == ROLLOUT:
        why = "with `env` the policies are rolled out, and nothing is estimated"
        given = {
            "validation.estimator": validation.estimator is not None,
            "gate.promote_on_estimate": gate.promote_on_estimate,
        }
    else:
        why = "without `env` there are no rollouts, and the scores are estimates"
        given = {
            "gate.min_return": gate.min_return is not None,
            "gate.min_worst_tenth": gate.min_worst_tenth is not None,
            "gate.info": bool(gate.info),
            "gate.return_bounds": gate.return_bounds is not None,
            "validation.info": bool(validation.info),
            "validation.scenarios": bool(validation.scenarios),
        }
    if idle := [name for name, is_set in given.items() if is_set]:
        logger.warning(_IDLE, ", ".join(idle), why)
    if gate.promote_on_estimate and (flaw := UNRELIABLE.get(method_of(settings))):
        logger.warning(_IDLE, "gate.promote_on_estimate", flaw)
    if gate.must_beat_baseline and Baseline.of(settings) is None:
        logger.warning(_IDLE, "gate.must_beat_baseline", "there is no baseline in `gate.baseline`")


def warn_of_unchecked_limits(settings: PipelineSettings, dataset: Path) -> None:
    limits = limits_of(settings) if method_of(settings) == FQE else {}
    if limits and (readings := limited_readings(Dataset(dataset).spaces, limits)):
        logger.warning(
            "The gate cannot check the limits of %s, since fitted Q evaluation predicts no "
            "readings. Add `simulator: {}` to have them checked.",
            ", ".join(readings),
        )


def warn_of_incomparable_log(log: Dataset, limit: int) -> None:
    """`limit` is the most steps of the environment's episodes."""
    if problem := logged_returns(log, {}, limit, limit).incomparable:
        logger.warning(
            "The gate may not be able to compare with the log, since %s. Set "
            "`env.max_episode_steps` or `data.episode_length` to match, or name the controller in "
            "`gate.baseline`.",
            problem,
        )
