"""Settings of validation and the gate that cannot apply, to be said before any training."""

from collections.abc import Iterator

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.data.dataset import Dataset
from rlpipe.validation.estimators.methods import ROLLOUT, method_of
from rlpipe.validation.gate.baseline import Baseline
from rlpipe.validation.gate.logged import logged_returns
from rlpipe.validation.gate.verdict import UNRELIABLE
from rlpipe.validation.limits import limited_readings, limits_of


def idle_settings(settings: PipelineSettings) -> Iterator[str]:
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
        yield f"{', '.join(idle)} will not apply: {why}."
    if gate.promote_on_estimate and (method := method_of(settings)) in UNRELIABLE:
        yield f"gate.promote_on_estimate will not apply: {UNRELIABLE[method]}."
    if gate.must_beat_baseline and Baseline.of(settings) is None:
        yield (
            "gate.must_beat_baseline will not apply: there is no baseline. Name a policy file or a "
            "function in `gate.baseline`."
        )


def unchecked_limits(settings: PipelineSettings, log: Dataset) -> Iterator[str]:
    readings = limited_readings(log.spaces, limits_of(settings))
    if readings and method_of(settings) == "fqe":
        yield (
            f"The gate cannot check the limits of {', '.join(readings)}, since fitted Q evaluation "
            "predicts no readings. Add `simulator: {}` to have them checked."
        )


def incomparable_log(log: Dataset, limit: int) -> Iterator[str]:
    """`limit` is the most steps of the environment's episodes."""
    if problem := logged_returns(log, {}, limit, limit).incomparable:
        yield (
            f"The gate may not be able to compare with the log, since {problem}. Set "
            "`env.max_episode_steps` or `data.episode_length` to match, or name the controller in "
            "`gate.baseline`."
        )
