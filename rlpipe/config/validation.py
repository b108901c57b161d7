"""The `validation`, `gate` and `export` sections."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from rlpipe.config.base import NonNegative, Number, PositiveCount, Settings, defaults


def _rising(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] >= pair[1]:
        raise ValueError("the first number should be below the second")
    return pair


Span = Annotated[tuple[Number, Number], AfterValidator(_rising)]


class ScenarioSettings(Settings):
    """A variant of the environment in which the candidate must pass too."""

    kwargs: dict[str, JsonValue]
    """Arguments that replace or join `env.kwargs`."""
    min_return: Number | None = None
    """The mean return to reach here, in place of `gate.min_return`."""


class FqeSettings(Settings):
    """Fitted Q evaluation, which scores policies from the log when there is no `env`."""

    steps: PositiveCount = 3_000
    """Updates of each fit. Raise it when an estimate has not settled."""
    batch_size: PositiveCount = 256
    """Transitions in each update."""
    hidden: tuple[PositiveCount, ...] = Field(default=(64, 64), min_length=1)
    """The width of each hidden layer of the evaluating critics."""


class DynamicsSettings(Settings):
    """The `dynamics` estimator, which rolls policies out in networks that predict the next step."""

    steps: PositiveCount = 5_000
    """Updates of the networks."""
    hidden: tuple[PositiveCount, ...] = Field(default=(128, 128), min_length=1)
    """The width of each of their hidden layers."""


class ValidationSettings(Settings):
    """How candidates are scored."""

    episodes: PositiveCount = 100
    """Episodes that a policy runs in each round."""
    info: dict[str, Literal["last", "sum"]] = {}
    """`info` keys to report, by episode's `last` value or `sum`: `{success: last, cost: sum}`."""
    scenarios: dict[str, ScenarioSettings] = {}
    """Variants of the environment, by name."""
    reference: Span | None = None
    """`[random, expert]`: the returns that count as 0 and 100 in normalised scores."""
    holdout: Annotated[Number, Field(gt=0, lt=1)] = 0.1
    """Without `env`: the share of the log's episodes that is kept out of training."""
    estimator: str | None = None
    """Without `env`: `simulator`, `fqe`, `dynamics` or your own. Default: the first that can be."""
    fqe: FqeSettings = FqeSettings()
    dynamics: DynamicsSettings = defaults()


class MeanLimits(Settings):
    """The range in which a mean must lie."""

    min: Number | None = None
    """The lowest that passes."""
    max: Number | None = None
    """The highest that passes."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give `min`, `max` or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class Margins(Settings):
    """What a candidate must bear in a learned simulator, as factors. 1 asks for nothing."""

    gain: Annotated[Number, Field(ge=1, le=4)] = 2.0
    """On the effect of every action."""
    delay: Annotated[Number, Field(ge=1, le=3)] = 1.5
    """On the dead time."""


class GateSettings(Settings):
    """When a candidate becomes the champion."""

    baseline: Annotated[str, Field(min_length=1)] | None = "log"
    """The controller that runs today: `log`, a policy file, `module:function`, or null for none.
    Unless it is given, a function or an ONNX file in `finetune.from` takes the log's place."""
    must_beat_baseline: bool | None = None
    """False asks only to be no worse. Default: true, but a champion stands in for the log."""
    min_return: Number | None = None
    """The mean return that a candidate must reach. It is never applied to an estimate."""
    min_worst_tenth: Number | None = None
    """The mean return that the worst tenth of its episodes must reach."""
    info: dict[str, MeanLimits] = {}
    """Limits on the means of the keys in `validation.info`, such as `{cost: {max: 5}}`."""
    min_improvement: NonNegative = 0.0
    """By how much a candidate must be shown to beat the champion, and a baseline it must beat."""
    confidence: Annotated[Number, Field(ge=0.5, le=0.999)] = 0.95
    """The confidence of each of the two one-sided tests of an improvement."""
    return_bounds: Span | None = None
    """`[lowest, highest]` return of an episode. With it, the tests allow for unseen failures."""
    margins: Margins = defaults()
    promote_on_estimate: bool = False
    """Promote on an estimate without `promote --approve`. Never on `fqe` or `dynamics`."""


class ExportSettings(Settings):
    """What is kept ready for a serving process."""

    onnx: bool = False
    """Export each champion to ONNX before `champion.json` names it."""
