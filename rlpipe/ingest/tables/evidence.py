"""Whether a column's first values allow the role that its usual name suggests."""

import math
from collections import Counter
from itertools import pairwise

from rlpipe.ingest.tables.spelling import is_date, is_value, parse_number, split_unit

FEWEST = 5
"""Fewer values show nothing of how a column moves."""


def numbers_in(texts: list[str]) -> list[float]:
    try:
        values = [float(text) for text in texts]
    except ValueError:
        bare = ((split_unit(text) or [text])[0] for text in texts)
        values = [each for text in bare if (each := parse_number(text, ".")) is not None]
    return [value for value in values if math.isfinite(value)]


def holds_dates(texts: list[str]) -> bool:
    return 2 * sum(map(is_date, texts[:10])) > len(texts[:10])


def holds_words(texts: list[str]) -> bool:
    return bool(texts) and all(
        not is_value(text) and not set(text) & set("[(") and parse_number(text, ".") is None
        for text in texts
    )


def contradicts(role: str, texts: list[str]) -> bool:
    if role == "time":
        return bool(texts) and not any(letter.isdigit() for text in texts for letter in text)
    if role in ("step", "reward", "terminated", "truncated", "done") and (
        holds_words(texts) or holds_dates(texts)
    ):
        return True
    if role in ("terminated", "truncated", "done"):
        numbers = numbers_in(list(set(texts)))
        return 2 * sum(number not in (0, 1) for number in numbers) > len(numbers)
    if role == "episode" and len(levels := set(texts)) >= max(FEWEST, 0.9 * len(texts)):
        return 2 * sum(number % 1 != 0 for number in numbers_in(list(levels))) > len(levels)
    return False


def counts_steps(texts: list[str], episodes: bool, timed: bool) -> bool:
    """A column called `t` or `step` may be a temperature, or a recipe's phase."""
    values = numbers_in(texts)
    if len(values) < FEWEST:
        return True
    moves = [round(after - before, 6) for before, after in pairwise(values)]
    whole, different = all(value % 1 == 0 for value in values), len(set(values))
    if episodes and (min(values) == 0 or (whole and (min(values) == 1 or different == 1))):
        return True
    ((move, often),) = Counter(moves).most_common(1)
    if move > 0 and 2 * often >= len(moves) and (whole or not timed):
        return True
    if whole and different > 0.5 * len(values):  # Its rows are shuffled, or some are missing.
        return True
    rises, falls = sum(move > 0 for move in moves), sum(move < 0 for move in moves)
    if timed:
        return False
    return min(rises, falls) <= 0.1 * (rises + falls) or (whole and min(values) in (0, 1))


def ends_marked(texts: list[str], episodes: list[str]) -> int | None:
    """On how many last rows a flag is set. None if it is set on others too, or is no flag."""
    if len(texts) != len(episodes) or len(set(texts)) > 2:
        return None
    values = {text: parse_number(text, ".") for text in set(texts)}
    last = [before != after for before, after in pairwise([*episodes, ""])]
    marked = [end for text, end in zip(texts, last, strict=True) if values[text]]
    steps_between = 2 * sum(last) < len(last)
    return len(marked) if steps_between and set(values.values()) <= {0, 1} and all(marked) else None
