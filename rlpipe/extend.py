"""What an algorithm or an estimator of your own is written with. docs/extending.md shows how."""

from rlpipe.config.base import Settings
from rlpipe.training.experience.batch import Batch
from rlpipe.training.job import Job
from rlpipe.training.loss import Loss, Terms, bellman_error
from rlpipe.validation.estimators.base import Estimator
from rlpipe.validation.evidence import Sample

__all__ = ["Batch", "Estimator", "Job", "Loss", "Sample", "Settings", "Terms", "bellman_error"]
