"""The `network` section."""

from pydantic import Field

from rlpipe.config.base import CodeName, PositiveCount, Settings


class NetworkSettings(Settings):
    """The shape of the actor and the critics, which every stage shares."""

    hidden: tuple[PositiveCount, ...] = Field(default=(256, 256), min_length=1)
    """The width of each hidden layer."""
    critics: PositiveCount = 2
    """How many Q networks are trained side by side."""
    layer_norm: bool = True
    """Normalise the critics' hidden layers, which bounds their values away from the data."""
    factory: CodeName | None = None
    """`module:function`, called as `(role, inputs, outputs)` for each network in place of ours."""
