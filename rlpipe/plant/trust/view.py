"""What the judge shows in the report: trends, the model's fit, step responses and ranges."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rlpipe.config.limits import LimitSettings
from rlpipe.data.arrays import Array
from rlpipe.plant.model.diagnostics import HORIZONS, Response, forecast, longest_horizon
from rlpipe.plant.stored import Fitted
from rlpipe.plant.trust.stretches import Played
from rlpipe.spaces.specs import Spaces, action_names, reading_names
from rlpipe.validation.plant import PlantView, ReadingFit, StepResponse, ValidRange
from rlpipe.validation.traces import Comparison, Traces

_MOST_TAGS = 6


def traces_of(played: Played, spaces: Spaces, member: int = 0) -> Traces:
    def reached(values: Tensor) -> Array:
        counted = played.weights[member].view(*values.shape[1:3], *[1] * (values.dim() - 3))
        return values[member].where(counted > 0.5, torch.nan).numpy()

    readings, actions = played.frames.tensor_split([spaces.observation.size], -1)
    if spaces.action.kind == "discrete":
        actions = actions.argmax(-1, keepdim=True).float() + spaces.action.start
    terms = {text: reached(values) for text, values in played.parts.items()}
    return Traces(reached(readings), reached(actions), np.sum(list(terms.values()), 0), terms)


def plant_view(
    fitted: Fitted,
    played: Mapping[str, Played],
    responses: Sequence[Response],
    limits: Mapping[str, LimitSettings],
) -> PlantView:
    described, log = fitted.description, fitted.for_judging.log
    spaces = described.spaces
    readings = reading_names(spaces.observation)
    actions = action_names(spaces.action.names, spaces.action.columns)
    comparison = Comparison(
        spaces,
        {name: traces_of(each, spaces) for name, each in played.items()},
        limits,
        {p.reading: p.level if p.setpoint is None else p.setpoint for p in described.pairs},
    )
    shown = list(dict.fromkeys([*(pair.reading for pair in described.pairs), *log.predicted]))
    shown = [entry for entry in shown if entry in log.predicted][:_MOST_TAGS]
    tags = readings if log.discrete else [*readings, *actions]
    return PlantView(
        period=described.period,
        figures=comparison.figures(),
        stretches=comparison.stretches(),
        fits=list(_fits(fitted, shown)),
        responses=[
            StepResponse(
                action=f"{actions[0]} = {each.action + spaces.action.start}"
                if log.discrete
                else actions[each.action],
                reading=readings[entry],
                size=each.size,
                members=each.changes[..., entry].tolist(),
            )
            for each in responses[:_MOST_TAGS]
            for entry in shown
        ],
        ranges=[
            ValidRange(tag=tag, low=float(log.low[n]), high=float(log.high[n]))
            for n, tag in enumerate(tags)
        ],
    )


def _fits(fitted: Fitted, entries: Sequence[int]) -> Iterator[ReadingFit]:
    """Of the simulator that training used, on the judge's rows."""
    simulator = fitted.for_training.on(fitted.for_judging.log)
    steps = longest_horizon(simulator, HORIZONS[-1])
    found = forecast(simulator, steps)
    for entry in entries:
        # A stretch in which the reading moved more than in most.
        moved = found.logged[..., entry].std(1, correction=0).argsort()
        drawn = moved[3 * len(moved) // 4]
        yield ReadingFit(
            reading=reading_names(fitted.description.spaces.observation)[entry],
            steps=steps,
            error=float(found.error(steps)[entry]),
            unchanged=float(found.unchanged(steps)[entry]),
            logged=found.logged[drawn, :, entry].tolist(),
            predicted=found.predicted[drawn, :, entry].tolist(),
        )
