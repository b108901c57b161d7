"""What an algorithm of your own is written with. docs/extending.md shows how."""

from rlpipe.config.base import Settings
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms, bellman_error

__all__ = ["Batch", "Job", "Loss", "Settings", "Terms", "bellman_error"]
