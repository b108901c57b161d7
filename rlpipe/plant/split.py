"""Which rows of a log are learned from, and which are kept for the judge. It needs no torch."""

from rlpipe.data.dataset import Dataset


def first_judged_row(dataset: Dataset) -> int:
    """The judge has the last third, so a policy is tested on a later time than it learned from."""
    return 2 * len(dataset.table) // 3


def learning_rows(dataset: Dataset) -> slice:
    return slice(0, first_judged_row(dataset))


def judged_rows(dataset: Dataset) -> slice:
    return slice(first_judged_row(dataset), None)
