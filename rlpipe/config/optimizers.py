"""How each part of a learner is optimized. Descriptions only, so no state outlives a stage."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from rlpipe.config.base import Positive, Settings, defaults

Shape = Literal["constant", "linear", "cosine"]
ClassName = Annotated[str, Field(pattern=r"^(\w+|[\w.]+:[\w.]+)$")]


class SchedulerSettings(Settings):
    """A learning-rate scheduler, which steps once in each of the stage's updates."""

    named: ClassName = Field(alias="class")
    """A class in `torch.optim.lr_scheduler`, or `module:Class`."""
    options: dict[str, JsonValue] = {}
    """Its arguments, such as `step_size`."""


class OptimizerSettings(Settings):
    """One part's optimizer, which acts on that part's loss terms alone."""

    name: Literal[
        "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam",
        "RMSprop", "Rprop", "SGD",
    ] = "Adam"  # fmt: skip
    """A class in `torch.optim`. LBFGS, SparseAdam and Muon do not fit these networks."""
    named: ClassName | None = Field(default=None, alias="class")
    """In place of `name`: any subclass of `torch.optim.Optimizer`, as `module:Class`."""
    learning_rate: Positive | None = None
    """In place of the stage's `learning_rate`."""
    schedule: Shape | None = None
    """How the rate falls to zero. Unless given, the algorithm's own, which is mostly constant."""
    scheduler: SchedulerSettings | None = None
    """In place of `schedule`."""
    clip_norm: Positive | None = None
    """The largest norm of the part's gradient. On-policy learners take 0.5 unless given."""
    clip_value: Positive | None = None
    """The largest size of any one entry of the gradient."""
    options: dict[str, JsonValue] = {}
    """Further arguments of the class, such as `weight_decay`."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if self.named and self.name != "Adam":
            raise ValueError("give either `name` or `class`")
        if self.scheduler and self.schedule:
            raise ValueError("give either `schedule` or `scheduler`")
        return self


class Optimizers(Settings):
    """An optimizer for each part. Parts that the algorithm lacks are ignored."""

    actor: OptimizerSettings = defaults()
    """For the policy."""
    critics: OptimizerSettings = defaults()
    """For the Q networks."""
    value: OptimizerSettings = defaults()
    """For the value function of IQL, BC and the on-policy learners."""
    temperature: OptimizerSettings = defaults()
    """For the entropy bonus's weight in SAC and CQL."""
