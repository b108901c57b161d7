"""The `data` section."""

from rlpipe.config.base import Number, Settings


class DataSettings(Settings):
    """The logs to learn from."""

    path: str | list[str]
    """A file, folder, glob or Minari id, or a list of them."""
    action_bounds: tuple[Number | list[Number], Number | list[Number]] | None = None
    """`[low, high]`, each one number or one for every action. The environment's bounds win."""
