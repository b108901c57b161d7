"""What the judge shows in the report: trends, the model's fit, step responses and ranges."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rlpipe.config.limits import LimitSettings
from rlpipe.control import Controller
from rlpipe.data.arrays import Array
from rlpipe.plant.diagnostics import Response, held_out_forecast, lag_and_dead_time, step_responses
from rlpipe.plant.log import PlantLog, spread_of
from rlpipe.plant.simulator import Simulator, Trajectories
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.checks import Trust
from rlpipe.spaces.specs import reading_names
from rlpipe.validation.plant import ClosedLoop, PlantView, ReadingFit, StepResponse, ValidRange
from rlpipe.validation.traces import Comparison, Traces, setpoints_of

_MOST_TAGS, _MOST_STEPS = 6, 2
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
    controllers: Mapping[str, Controller],
    limits: Mapping[str, LimitSettings],
) -> PlantView:
    log, pairs = fitted.for_judging.known, fitted.description.roles.pairs
    readings = reading_names(log.spaces.observation)
    traces = {name: _traces(run, log) for name, run in runs.items()}
    comparison = Comparison(log.spaces, traces, limits, setpoints_of(pairs), log.predicted)
    shown = list(dict.fromkeys([*(pair.reading for pair in pairs), *log.predicted]))
    shown = [entry for entry in shown if entry in log.predicted][:_MOST_TAGS]
    responses = step_responses(fitted.for_judging, _SETTLING * trust.steps)
    return PlantView(
        period=fitted.description.period,
        figures=comparison.figures(),
        stretches=comparison.stretches(),
        closed_loop=_closed_loop(fitted, trust.tags, comparison, controllers),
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


@torch.no_grad()
def _closed_loop(
    fitted: Fitted, tags: list[str], comparison: Comparison, controllers: Mapping[str, Controller]
) -> list[ClosedLoop]:
    """From rest, a step in each of the first setpoints, and a load at each of the first amounts."""
    judge, pairs = fitted.for_judging, fitted.description.roles.pairs
    log, action, steps = judge.log, judge.log.spaces.action, 2 * fitted.description.horizon
    stepped = [pair.setpoint for pair in pairs if pair.setpoint is not None][:_MOST_STEPS]
    stepped += range(log.readings, len(tags))[:_MOST_STEPS]
    if not (pairs and stepped):
        return []
    spans = log.high - log.low
    for pair in (pair for pair in pairs if pair.setpoint is not None):
        spans[pair.setpoint] = spans[pair.reading]  # It may never have moved.
    added, titles = torch.zeros(len(stepped), 3 * steps, log.width), []
    for row, entry in enumerate(stepped):
        added[row, 2 * steps :, entry] = size = float(f"{spans[entry] / 10:.1g}")
        what = "A step of" if entry < log.readings else "An unmeasured load like a step of"
        titles.append(f"{what} {size:g} in {tags[entry]}")
    rows = judge.starting_rows()
    usual = rows[
        ((log.frames[rows] - log.frames.mean(0)) / spread_of(log.frames)).norm(dim=1).argmin()
    ]
    plant, traces = replace(judge, dynamics=judge.dynamics.select([0])), {}
    shift, load = added.tensor_split([log.readings], -1)
    for name, controller in controllers.items():
        frames = plant.at_rest(controller, usual.expand(len(added)), load, shift)
        frames = frames[0, :, -steps - steps // 8 :]
        applied = (log.decoded(frames) + action.start).numpy()
        traces[name] = Traces(frames[..., : log.readings].numpy(), applied, applied[..., 0])
    shown = replace(comparison, traces=traces)
    return [ClosedLoop(title=title, trends=shown.trends(n)) for n, title in enumerate(titles)]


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
