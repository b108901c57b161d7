"""The `simulator` section, and the settings of the algorithms that it makes the defaults."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rlpipe.config.base import Count, Fraction, Positive, PositiveCount, Settings
from rlpipe.config.stage import OfflineSettings, OnlineSettings

Members = Annotated[PositiveCount, Field(ge=2, le=64)]
Start = Literal["pid", "plain clone", "plain clone with no history", "other"]
STEPS: dict[Start, int] = {
    "pid": 50,
    "plain clone": 100,
    "plain clone with no history": 600,
    "other": 80,
}


class SimulatorSettings(Settings):
    """A simulator that is learned from the log."""

    lags: Literal["auto"] | Annotated[PositiveCount, Field(le=256)] = "auto"
    """The past steps that a model sees. They must reach beyond the plant's dead time."""
    members: Members = 8
    """The models that predict, and in which policies are trained. Each holds out other rows."""
    judges: Members = 8
    """The models in which policies are judged, fitted to the last third of the log."""
    hidden: Annotated[PositiveCount, Field(le=1024)] = 16
    """The width of the network that each model has beside its linear part."""
    steps: PositiveCount = 900
    """Updates of each network. From 300 on it is then refined on free runs, in proportion."""
    signs: dict[str, dict[str, Literal["+", "-"]]] = {}
    """Which way more of an action moves a reading in the end, such as `{power: {temp: "+"}}`."""


class PretrainClone(OfflineSettings):
    """A copy of the logging controller, which an operator's occasional moves do not sway."""

    learns: ClassVar[tuple[str, ...]] = ("actor",)

    algorithm: Literal["clone"] = "clone"
    steps: PositiveCount = 1_500
    """Updates. None are made where a linear controller explains the log."""
    learning_rate: Positive = 3e-3
    """For the actor."""
    n_step: Literal[1] = 1
    """It learns no values."""
    eval_interval: Count = 0
    """Updates between the curve's points. 0 turns it off."""


class FinetuneBPTT(OnlineSettings):
    """Backpropagation through time: the gradient of the return, through the learned simulator."""

    learns: ClassVar[tuple[str, ...]] = ("actor",)
    needs_simulator: ClassVar[bool] = True

    algorithm: Literal["bptt"] = "bptt"
    steps: Literal["auto"] | PositiveCount = "auto"
    """Updates. `auto` goes by what it starts from, and is 50 to 600."""
    horizon: Literal["auto"] | Annotated[PositiveCount, Field(le=2048)] = "auto"
    """The steps of each rollout. `auto` goes by the plant's response, and may span a day."""
    batch_size: PositiveCount = 72
    """Rollouts in one update."""
    learning_rate: Positive = 1.2e-2
    """For the correction to a linear clone. Any other actor takes from a fifth to two thirds."""
    margin: Annotated[Fraction, Field(le=0.5)] = 0.15
    """Actions are made up to this share stronger or weaker, and a little later, for robustness."""
    eval_interval: Count = 0
    """Updates between the curve's points. 0 turns it off."""

    @model_validator(mode="after")
    def _collects_nothing(self) -> Self:
        for name in ("frames", "envs", "floor"):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"bptt collects no frames, so `{name}` does not apply. Its budget is `steps`"
                )
        return self

    @property
    def ticks(self) -> int:
        return STEPS["other"] if self.steps == "auto" else self.steps

    def settled(self, start: Start) -> Self:
        return self.changed(steps=STEPS[start]) if self.steps == "auto" else self
