"""What the judge shows in the report: trends, the model's fit, step responses and ranges."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from rlpipe.config.limits import LimitSettings
from rlpipe.data.arrays import Array
from rlpipe.plant.diagnostics import Response, held_out_forecast, lag_and_dead_time, step_responses
from rlpipe.plant.log import PlantLog
from rlpipe.plant.simulator import Simulator, Trajectories
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.checks import Trust
from rlpipe.spaces.specs import reading_names
from rlpipe.validation.plant import PlantView, ReadingFit, StepResponse, ValidRange
from rlpipe.validation.traces import Comparison, Traces

_MOST_TAGS = 6
_FREE_RUN, _SETTLING = 200, 3


def reached(run: Trajectories, values: Tensor) -> Array:
    """Values for each step of a run, with NaN where it has most likely ended."""
    weights = run.weights.view(*values.shape[:3], *[1] * (values.dim() - 3))
    return values.where(weights > 0.5, torch.nan).numpy()


def _traces(run: Trajectories, log: PlantLog) -> Traces:
    """In the first member."""
    actions = log.decoded(run.frames) + log.spaces.action.start
    series = (run.frames[..., : log.readings], actions, sum(run.parts.values(), torch.zeros(())))
    readings, applied, rewards = (reached(run, each)[0] for each in series)
    terms = {text: reached(run, values)[0] for text, values in run.parts.items()}
    return Traces(readings, applied, rewards, terms)


def plant_view(
    fitted: Fitted,
    trust: Trust,
    runs: Mapping[str, Trajectories],
    limits: Mapping[str, LimitSettings],
) -> PlantView:
    log, pairs = fitted.for_judging.known, fitted.description.roles.pairs
    readings = reading_names(log.spaces.observation)
    traces = {name: _traces(run, log) for name, run in runs.items()}
    setpoints = {p.reading: p.level if p.setpoint is None else p.setpoint for p in pairs}
    comparison = Comparison(log.spaces, traces, limits, setpoints)
    shown = list(dict.fromkeys([*(pair.reading for pair in pairs), *log.predicted]))
    shown = [entry for entry in shown if entry in log.predicted][:_MOST_TAGS]
    responses = step_responses(fitted.for_judging, _SETTLING * trust.steps)
    return PlantView(
        period=fitted.description.period,
        figures=comparison.figures(),
        stretches=comparison.stretches(),
        fits=list(_fits(fitted.model, shown)),
        responses=[
            _response(each, entry, readings[entry])
            for each in responses[:_MOST_TAGS]
            for entry in shown
        ],
        ranges=[
            ValidRange(tag=tag, low=float(log.low[n]), high=float(log.high[n]))
            for n, tag in enumerate(trust.tags)
        ],
    )


def _response(response: Response, entry: int, reading: str) -> StepResponse:
    changes, value = response.changes[..., entry], response.value
    mean = changes.mean(0)
    times = lag_and_dead_time(mean)
    lag, dead_time = times or (None, None)
    return StepResponse(
        action=response.name if value is None else f"{response.name} = {value:g}",
        reading=reading,
        size=response.size,
        members=changes.tolist(),
        gain=float(mean[-1] if times else mean[len(mean) // 2 :].diff().mean()) / response.size,
        lag=lag,
        dead_time=dead_time,
    )


def _fits(model: Simulator, entries: Sequence[int]) -> Iterator[ReadingFit]:
    found = held_out_forecast(model, _FREE_RUN)
    for entry in entries:
        # A stretch in which the reading moved more than in most.
        moved = found.logged[..., entry].std(1, correction=0).argsort()
        drawn, error = moved[3 * len(moved) // 4], found.error(entry, found.steps)
        yield ReadingFit(
            reading=reading_names(model.log.spaces.observation)[entry],
            steps=found.steps,
            error=error.model,
            unchanged=error.unchanged,
            linear_error=error.linear,
            logged=found.logged[drawn, :, entry].tolist(),
            predicted=found.predicted[drawn, :, entry].tolist(),
            linear=found.linear[drawn, :, entry].tolist(),
        )
