"""Calling the user's reward function."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from rlpipe.config.language import RewardSettings
from rlpipe.errors import DivergenceError, EnvError, InputError
from rlpipe.language.corpus import Line
from rlpipe.plugins import import_named


class Reward:
    def __init__(self, settings: RewardSettings, kwargs: Mapping[str, Any] | None = None) -> None:
        self._name, self._kwargs = settings.reward, {**settings.kwargs, **(kwargs or {})}
        self._function = import_named(settings.reward, "env.reward", settings)
        if not callable(self._function):
            raise InputError(f"env.reward: {self._name} is not a function.")

    def __call__(self, line: Line, response: str) -> dict[str, float]:
        """`reward`, and any other numbers that the function returned beside it."""
        case = f"the prompt {line.prompt[:80]!r} and the response {response[:80]!r}"
        try:
            given = self._function(
                line.prompt, response, copy.deepcopy(line.fields), **self._kwargs
            )
        except Exception as error:
            raise EnvError(
                f"{self._name} raised on {case}: {type(error).__name__}: {error}"
            ) from error
        try:
            scores = given if isinstance(given, Mapping) else {"reward": given}
            numbers = {key: float(scores[key]) for key in ("reward", *scores)}
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{self._name} should return a number, or a dict of numbers with `reward`. For "
                f"{case} it returned {given!r:.80}."
            ) from None
        if not all(map(math.isfinite, numbers.values())):
            raise DivergenceError(f"{self._name} gave a number that is not finite for {case}")
        return numbers
