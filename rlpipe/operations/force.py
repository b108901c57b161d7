"""`--force`: making a stage's result again, though the store has it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlpipe.stages.base import Run
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Store, Workspace


class _Forgetful(Store):
    def __init__(self, location: str, stage: str | None) -> None:
        super().__init__(location)
        self._stage = stage
        self._discarded: set[str] = set()

    def build(
        self, recipe: Recipe, make: Callable[[Workspace], dict[str, Any]]
    ) -> tuple[Artifact, bool]:
        if self._stage in (None, recipe.stage) and recipe.reference not in self._discarded:
            self._discarded.add(recipe.reference)
            self.discard(recipe)
        return super().build(recipe, make)


def forced(run: Run, stage: str | None = None) -> Run:
    """The same run, which reuses no result of this stage, or of any."""
    return replace(run, store=_Forgetful(run.store.location, stage))
