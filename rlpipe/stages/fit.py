"""The fit stage: a dataset in, a simulator and its judge out. A reused one needs no torch."""

from dataclasses import replace
from typing import Any

from rlpipe.config.control import ControlPipeline
from rlpipe.errors import InputError
from rlpipe.plant.description import PID_FILE, HeldOutError
from rlpipe.stages.base import ArtifactResult, PolicyRef, Run
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.store import Workspace

_AFTER_THE_MODELS = {"history", "margins", "pid"}


class FitResult(ArtifactResult):
    history: int
    """The steps that a policy sees."""
    lags: int
    """The steps that the simulator sees."""
    errors: dict[str, list[HeldOutError]]
    """For each reading that is predicted, each member's on rows that it was not fitted to."""
    learned_reward: bool
    """Whether a network gives the reward or a part of it, and not the formula alone."""
    resumed_from: int | None
    """How many of the stage's parts were there already, from an earlier attempt or fit."""

    @property
    def pid(self) -> PolicyRef | None:
        """A PID that was tuned in the model, where the log shows loops."""
        artifact, content = self.artifact, self.artifact.manifest.files.get(PID_FILE)
        return PolicyRef(artifact.path / PID_FILE, content, artifact.reference) if content else None

    def table(self) -> list[list[str]]:
        """The held-out errors as text, with a header row."""
        steps = [each.steps for each in next(iter(self.errors.values()))]
        header = ["mean error (linear model, no change)", *(f"{n} ahead" for n in steps)]
        rows = [
            [
                name,
                *(f"{each.model:.3g} ({each.linear:.3g}, {each.unchanged:.3g})" for each in errors),
            ]
            for name, errors in self.errors.items()
        ]
        return [header, *rows]


def absent(run: Run) -> str | None:
    if run.settings.learns_simulator:
        return None
    return "This pipeline learns no simulator. Add `simulator: {}` to it."


def settings_of(run: Run) -> ControlPipeline:
    settings = run.settings
    if not isinstance(settings, ControlPipeline) or settings.simulator is None:
        raise InputError(absent(run))
    return settings


def recipe(run: Run, dataset: Artifact) -> Recipe:
    settings = settings_of(run)
    assert settings.simulator is not None
    assert settings.data is not None
    return Recipe(
        "fit",
        {
            "seed": settings.seed,
            "simulator": settings.simulator.as_json(),
            "history": settings.history,
            "reward": settings.data.reward,
            **settings.data.columns.model_dump(include={"action", "exogenous", "setpoints"}),
            "margins": settings.gate.margins.as_json(),
            "pid": settings.tunes_pid
            and {n: each.as_json() for n, each in settings.limits.items()},
            "period": dataset.manifest.summary.get("period"),
        },
        inputs={"dataset": dataset.content},
        parents={"dataset": dataset.reference},
        revision=4,
    )


def fit(run: Run, dataset: Artifact) -> FitResult:
    def make(workspace: Workspace) -> dict[str, Any]:
        from rlpipe.stages.fitting import fit_models

        own = {key: each for key, each in wanted.settings.items() if key not in _AFTER_THE_MODELS}
        models = replace(wanted, stage="model", settings=own)
        return fit_models(run, settings_of(run), dataset, models, workspace)

    wanted = recipe(run, dataset)
    return run.build(wanted, make, FitResult)
