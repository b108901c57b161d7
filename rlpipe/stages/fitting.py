"""The work of the fit stage. Imports torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlpipe.config.control import ControlPipeline, NetworkSettings
from rlpipe.data.dataset import Dataset
from rlpipe.errors import InputError
from rlpipe.plant import description as files
from rlpipe.plant.controllers.clone import fit_clone, is_faithful, latest_tuning, start_as_clone
from rlpipe.plant.controllers.simple import memory_of
from rlpipe.plant.description import Description, Models, Tuning
from rlpipe.plant.diagnostics import free_run_error, held_out_errors, response_horizon
from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog, latest_rows, split
from rlpipe.plant.margins import borne
from rlpipe.plant.model.actuator import ROWS, fit_actuator
from rlpipe.plant.model.ensemble import Ensemble
from rlpipe.plant.model.fitting import fit_ensemble, folds, resamples
from rlpipe.plant.model.inner_loops import fit_inner_loops, inner_loops
from rlpipe.plant.model.lags import lags_of_model
from rlpipe.plant.model.regression import Regression
from rlpipe.plant.model.reward import fit_reward
from rlpipe.plant.pid import on_loops, tune
from rlpipe.plant.roles import find_roles
from rlpipe.plant.signs import known_signs, obeying
from rlpipe.plant.simulator import Simulator
from rlpipe.plant.stored import Tensors, packed, under, unpacked, with_prefix
from rlpipe.plant.trust.operators import confounding
from rlpipe.policy.agent import Agent, save_agent
from rlpipe.policy.header import Header
from rlpipe.policy.history import LOOP_LAGS
from rlpipe.seeds import derive_seed
from rlpipe.stages.base import Run
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.documents import encode
from rlpipe.store.store import Workspace
from rlpipe.training.compute.plan import threads
from rlpipe.training.handoff import fresh_header

LEAST_ROWS = 150
_PARTS = ("training", "judge", "baseline")
_EVERY_BLOCK, _REPEATED = 0.5, 3.0
"""A schedule's held-out days repeat the others, so learning them by heart gains up to so much."""
_NETWORK = NetworkSettings(hidden=(64, 64), critics=1)
_LEAST_JUDGED = 2_000


def _part(
    run: Run, recipe: Recipe, name: str, fit: Callable[[], tuple[Models, Tensors]]
) -> tuple[Models, Tensors, bool]:
    """Stored by itself, so that it outlives a failed attempt and a change of limits or margins."""

    def make(workspace: Workspace) -> dict[str, Any]:
        run.progress("fit", _PARTS.index(name), len(_PARTS), name)
        torch.manual_seed(derive_seed(run.settings.seed, "fit", name))
        described, tensors = fit()
        save_file(with_prefix(name, tensors), workspace.out / files.MODELS_FILE)
        return described.model_dump()

    part, found = run.store.build(replace(recipe, settings=recipe.settings | {"part": name}), make)
    return Models(**part.manifest.summary), load_file(part.path / files.MODELS_FILE), found


# The models are small, and one thread gives the same bytes on any number of cores.
@threads(1)
@torch.random.fork_rng(devices=[])
def fit_models(
    run: Run, settings: ControlPipeline, ingested: Artifact, recipe: Recipe, workspace: Workspace
) -> dict[str, Any]:
    """Fill `workspace.out`, and return the artifact's summary. The `recipe` is the models'."""
    own, data, dataset = settings.simulator, settings.data, Dataset(ingested.path)
    assert own is not None
    assert data is not None
    if len(dataset.table) < LEAST_ROWS:
        raise InputError(
            f"simulator: the log has {len(dataset.table):,} usable steps, and a simulator needs at "
            f"least {LEAST_ROWS}. Log more, or set `simulator: null`."
        )
    roles = find_roles(data, dataset)
    whole, learning, judged = split(dataset, roles)
    if not learning.predicted:
        raise InputError(
            "data.columns.exogenous leaves no reading for the simulator to predict. List only "
            "those that no action moves, such as setpoints and loads."
        )

    if own.lags != "auto" and own.lags * len(whole.seen) > (most := min(whole.size // 6, 4_000)):
        raise InputError(
            f"simulator.lags: {own.lags} steps of {len(whole.seen)} values are more than the "
            f"{most:,} inputs that this log can fit. Lower it, or leave it at `auto`."
        )
    signs = list(known_signs(own.signs, whole))

    def latest(rows: float) -> PlantLog:
        return PlantLog(dataset, latest_rows(dataset, rows), roles)

    def models(
        log: PlantLog, regression: Regression, actuator: Actuator, ensemble: Ensemble
    ) -> tuple[Models, Tensors]:
        reward = fit_reward(log, ensemble, data.reward, 2 * own.steps)
        ensemble, against = obeying(Simulator(actuator, ensemble, reward, whole), regression, signs)
        described = Models(
            lags=regression.lags,
            hinged=ensemble.hinged,
            terms=[term.text for term in reward.terms],
            learned_reward=reward.rest is not None,
            learned_ends=reward.ends is not None,
            independent=regression.independent_shares().tolist(),
            against_signs=against,
        )
        return described, packed(actuator, ensemble, reward)

    def for_training() -> tuple[Models, Tensors]:
        lags = lags_of_model(whole) if own.lags == "auto" else own.lags
        actuator = fit_actuator(latest(ROWS), lags)
        regression = Regression(actuator.followed(whole), lags, whole.transitions(lags))
        counts = folds(whole, own.members)
        ensemble = fit_ensemble(regression, counts, [own.hidden], own.steps)
        if len(inner_loops(regression)):
            kinds = (fit_inner_loops(regression, counts, 2 * own.steps), ensemble)
            inner, free, linear = (
                free_run_error(actuator, each, whole) for each in (*kinds, ensemble.linear_part())
            )
            ensemble = kinds[inner > min(linear, free * (_REPEATED if roles.scheduled else 1))]
        return models(whole, regression, actuator, ensemble)

    def for_judging() -> tuple[Models, Tensors]:
        """From the last third, unless that is short or shows less of an action than the rest.

        An inner loop's bounds show only in a few rows, so each of that kind takes every row.
        """
        lags, actuator = training.lags, trained.actuator
        excited = torch.tensor(training.independent) >= files.LEAST_INDEPENDENT
        last = [] if training.hinged else [latest(max(judged.size, _LEAST_JUDGED))]
        for log in (*last, whole):
            regression = Regression(actuator.followed(log), lags, log.transitions(lags))
            if regression.is_excited()[excited].all():
                break
        counts = resamples(own.judges)
        if training.hinged:
            ensemble = fit_inner_loops(regression, counts + _EVERY_BLOCK, 2 * own.steps)
        else:
            ensemble = fit_ensemble(regression, counts, [own.hidden], own.steps, draws=True)
        return models(log, regression, actuator, ensemble)

    training, tensors, had_model = _part(run, recipe, "training", for_training)
    trained = unpacked(training, under("training", tensors), whole)
    judge, judges, had_judge = _part(run, recipe, "judge", for_judging)
    run.progress("fit", len(_PARTS) - 1, len(_PARTS), _PARTS[-1])
    baseline, tuned = _baseline(settings, dataset, judged, 2 * own.steps)
    described = Description(
        period=ingested.manifest.summary.get("period"),
        roles=roles,
        training=training,
        judge=judge,
        horizon=response_horizon(trained),
        tuned_from=int(tuned[0]),
        confounding=confounding(baseline, whole, training.lags),
        clone_is_faithful=is_faithful(baseline, judged, tuned),
        margins=settings.gate.margins,
    )
    if settings.tunes_pid and _has_loops(learning, described):
        described.tuning, pid = _pid(settings, dataset, described, trained.on(learning), baseline)
        if described.tuning:
            save_agent(workspace.out / files.PID_FILE, pid.header, pid.state_dict())
    described.clone_bears = borne(baseline, trained, described.horizon, described.margins)
    (workspace.out / files.DESCRIPTION_FILE).write_bytes(encode(described))
    save_file(tensors | judges, workspace.out / files.MODELS_FILE)
    save_agent(workspace.out / files.BASELINE_FILE, baseline.header, baseline.state_dict())
    errors = held_out_errors(trained)
    run.progress("fit", len(_PARTS), len(_PARTS))
    return {
        "history": memory_of(baseline) if settings.history == "auto" else settings.history,
        "lags": training.lags,
        "errors": {name: [each.model_dump() for each in found] for name, found in errors.items()},
        "learned_reward": training.learned_reward,
        "resumed_from": had_model + had_judge or None,
    }


def _has_loops(log: PlantLog, described: Description) -> bool:
    """Whether it has setpoints and a reward, and shows what some amount does."""
    action = log.spaces.action
    if action.choices or log.spaces.observation.images or not log.roles.pairs:
        return False
    return bool(log.rewards.std() > 0) and any(map(described.knows, range(action.size)))


def _pid(
    settings: ControlPipeline,
    dataset: Dataset,
    described: Description,
    simulator: Simulator,
    baseline: Agent,
) -> tuple[Tuning | None, Agent]:
    """Under the pipeline's limits, with a clone beside it for hand-backs and other actions."""
    assert settings.simulator is not None
    own = settings.changed(history=max(LOOP_LAGS, memory_of(baseline)), network=_NETWORK)
    torch.manual_seed(derive_seed(settings.seed, "fit", "pid"))
    agent = Agent(fresh_header(own, "pid", dataset, Header))
    start_as_clone(agent, dataset, 0)
    tuning = tune(agent, baseline, simulator, described, -(-settings.simulator.steps // 36))
    return tuning, on_loops(agent, tuning.loops, tuning.usual_moves) if tuning else agent


def _baseline(
    settings: ControlPipeline, dataset: Dataset, log: PlantLog, steps: int
) -> tuple[Agent, Tensor]:
    """A clone of the controller that ran last, and the rows that it ran in.

    That controller knew nothing of this pipeline's history, limits or networks.
    """
    own = settings.changed(history="auto", limits={}, network=_NETWORK)
    torch.manual_seed(derive_seed(settings.seed, "fit", "baseline"))
    agent = Agent(fresh_header(own, "clone", dataset, Header))
    rows = latest_tuning(agent, log)
    fit_clone(agent, log, rows, steps)
    return agent, rows
