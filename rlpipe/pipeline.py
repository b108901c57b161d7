"""The table of stages, written once. A flow runs the same chain with each step as a task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlpipe.config.pipeline import PipelineSettings
from rlpipe.errors import InputError
from rlpipe.kinds.base import kind_named
from rlpipe.progress import Progress, silent
from rlpipe.stages import finetune as finetuning
from rlpipe.stages import fit as fitting
from rlpipe.stages import pretrain as pretraining
from rlpipe.stages import rehearse as rehearsing
from rlpipe.stages import validate as validation
from rlpipe.stages.base import ArtifactResult, PolicyRef, Run, TrainingResult, policy_at
from rlpipe.stages.contest import factory_changed
from rlpipe.stages.ingest import IngestResult
from rlpipe.stages.promote import PromotionResult, promote
from rlpipe.stages.report import write_report
from rlpipe.store.artifact import Artifact, Recipe, is_relative_key
from rlpipe.store.remote import mirror
from rlpipe.store.store import open_store
from rlpipe.validation.evidence import CHAMPION, PID

POLICIES = ("pretrained", "rehearsed", "finetuned")


@dataclass(frozen=True)
class RunResult:
    """Each stage's result, or None for a stage that was skipped."""

    ingest: IngestResult | None = None
    fit: fitting.FitResult | None = None
    pretrain: TrainingResult | None = None
    rehearse: TrainingResult | None = None
    finetune: TrainingResult | None = None
    validate: validation.ValidationResult | None = None
    promote: PromotionResult | None = None
    report: str | None = None


@dataclass(frozen=True, kw_only=True)
class Chain(RunResult):
    """The results so far, and the references that later stages take from them."""

    dataset: Artifact
    given: PolicyRef | None = None
    """The policy that `finetune.from` names."""
    given_is_champion: bool = False

    @classmethod
    def of(cls, run: Run, dataset: Artifact) -> "Chain":
        given, is_champion = given_policy(run)
        return cls(dataset=dataset, given=given, given_is_champion=is_champion)

    @property
    def simulator(self) -> Artifact | None:
        return self.fit.artifact if self.fit else None

    @property
    def pretrained(self) -> PolicyRef | None:
        return self.pretrain.checkpoint if self.pretrain else self.given

    @property
    def start(self) -> PolicyRef | None:
        return self.rehearse.checkpoint if self.rehearse else self.pretrained

    @property
    def trained(self) -> dict[str, TrainingResult]:
        """By the name of the policy that each stage gave."""
        results = zip(POLICIES, (self.pretrain, self.rehearse, self.finetune), strict=True)
        return {name: result for name, result in results if result}

    @property
    def candidates(self) -> dict[str, PolicyRef]:
        given = {"pretrained": self.given} if self.given and not self.given_is_champion else {}
        found = given | {name: result.checkpoint for name, result in self.trained.items()}
        return found | ({PID: self.fit.pid} if found and self.fit and self.fit.pid else {})


@dataclass(frozen=True)
class Stage:
    name: str
    inputs: tuple[str, ...]
    """The attributes of a chain that `function` and `find` take after the run."""
    function: Callable[..., Any]
    find: Callable[..., Any]
    """Its result if the store has its recipe's artifact, or else None."""
    settings: Callable[[Run], dict[str, Any]]
    """What its recipe holds besides its inputs."""
    cost: Callable[[Run, int], int]
    """The most steps that it takes in the environment, given an episode's greatest length."""
    absent: Callable[[Run], str | None] = lambda run: None
    """Why a pipeline does not have it."""
    on_demand: bool = False
    """Whether a later stage that runs alone may run it first."""

    def carry_out(self, run: Run, chain: Chain) -> Chain:
        result = run.step(self.name, self.function, *self._references(chain))
        return replace(chain, **{self.name: result})

    def look_up(self, run: Run, chain: Chain) -> Chain | None:
        result = self.find(run, *self._references(chain))
        return replace(chain, **{self.name: result}) if result else None

    def _references(self, chain: Chain) -> list[Any]:
        return [getattr(chain, name) for name in self.inputs]


def _finder(recipe: Callable[..., Recipe], result: type[ArtifactResult]) -> Callable[..., Any]:
    def find(run: Run, *references: Any) -> Any:
        artifact = run.store.find(recipe(run, *references))
        return artifact and result.of(artifact)

    return find


def _training(name: str, module: Any, *inputs: str, **more: Any) -> Stage:
    function, find = getattr(module, name), _finder(module.recipe, TrainingResult)
    return Stage(name, inputs, function, find, module.settings, module.cost, module.absent, **more)


def _validation_cost(run: Run, episode_steps: int) -> int:
    given, is_champion = given_policy(run)
    trained = [stage for stage in stages_of(run) if stage.name not in ("fit", "validate")]
    candidates = len(trained) + (given is not None and not is_champion)
    episodes = validation.simulator_episodes(run, candidates)
    return episodes * episode_steps + run.kind.trial_steps(episode_steps)


STAGES = (
    Stage(
        "fit",
        ("dataset",),
        fitting.fit,
        _finder(fitting.recipe, fitting.FitResult),
        settings=lambda run: {},
        cost=lambda run, episode_steps: 0,
        absent=fitting.absent,
        on_demand=True,
    ),
    _training("pretrain", pretraining, "dataset"),
    _training("rehearse", rehearsing, "dataset", "pretrained", "simulator", on_demand=True),
    _training("finetune", finetuning, "dataset", "start", "simulator"),
    Stage(
        "validate",
        ("dataset", "candidates"),
        validation.validate,
        validation.find,
        settings=validation.settings,
        cost=_validation_cost,
    ),
)
"""In their order. Ingest comes first and begins a chain, and promotion makes no artifact."""


def run_of(settings: PipelineSettings, progress: Progress = silent) -> Run:
    kind_named(settings.kind)  # Its extra may be missing.
    return Run(settings, open_store(settings.resolve(settings.store)), progress)


def given_policy(run: Run) -> tuple[PolicyRef | None, bool]:
    """The checkpoint that `finetune.from` names, and whether it is the present champion."""
    settings = run.settings
    if finetuning.absent(run) or not (settings.finetune and settings.finetune.start):
        return None, False
    if pretraining.imitated(run):
        return None, False
    champion = run.registry.champion()
    if settings.finetune.start != CHAMPION:
        policy = named_policy(run, settings.resolve(settings.finetune.start))
        return policy, champion is not None and champion.record.weights == policy.content
    if champion is None or factory_changed(run, champion):
        return None, False
    return PolicyRef(champion.policy, champion.record.weights, champion.record.origin), True


def stages_of(run: Run) -> list[Stage]:
    """Those that this pipeline has. A given policy takes the place of pretraining."""
    replaced = "pretrain" if given_policy(run)[0] else None
    return [stage for stage in STAGES if not stage.absent(run) and stage.name != replaced]


def found(run: Run, dataset: Artifact, before: str | None = None) -> Chain:
    """What the store already holds, up to the first stage that it lacks."""
    chain = Chain.of(run, dataset)
    for stage in stages_of(run):
        if stage.name == before or not (longer := stage.look_up(run, chain)):
            break
        chain = longer
    return chain


def named_policy(run: Run, location: str) -> PolicyRef:
    """The checkpoint at a path or URL, with its lineage if this store made it."""
    policy = policy_at(mirror(location))
    reference = reference_of(policy.path.parent)
    manifest = run.store.manifest(reference) if is_relative_key(reference) else None
    if manifest and policy.content in manifest.files.values():
        return replace(policy, origin=reference)
    return policy


def reference_of(folder: Path) -> str:
    """What an artifact in this folder would be called."""
    return f"{folder.parent.name}/{folder.name}"


def stages_until(run: Run, until: str) -> list[Stage]:
    """This pipeline's stages, up to and with that one."""
    order = ["ingest", *(stage.name for stage in STAGES), "promote"]
    if until not in order:
        raise InputError(f"There is no stage {until!r} to stop after: {', '.join(order)}.")
    for stage in STAGES:
        if stage.name == until and (reason := stage.absent(run)):
            raise InputError(reason)
    return [stage for stage in stages_of(run) if order.index(stage.name) <= order.index(until)]


def train(run: Run, dataset: Artifact, until: str = "promote") -> Chain:
    """Every stage before validation, or up to and with `until`."""
    stages = [stage for stage in stages_until(run, until) if stage.name != "validate"]
    last = "validate" if until == "promote" or not stages else stages[-1].name
    if not getattr(found(run, dataset), last):
        run.kind.try_env(dataset.path)
    chain = Chain.of(run, dataset)
    for stage in stages:
        chain = stage.carry_out(run, chain)
    return chain


def judge(run: Run, dataset: Artifact, candidates: dict[str, PolicyRef]) -> PromotionResult:
    scores = run.step("validate", validation.validate, dataset, candidates)
    return run.step("promote", promote, scores)


def after_ingest(run: Run, ingested: IngestResult, until: str = "promote") -> RunResult:
    """Every later stage and the report, or the stages up to and with `until`."""
    dataset, result = ingested.artifact, RunResult(ingest=ingested if run.settings.data else None)
    if until == "ingest":
        return result
    validation.check(run, dataset)
    trained = train(run, dataset, until)
    result = replace(result, **{stage.name: getattr(trained, stage.name) for stage in STAGES})
    if until == "validate":  # What is never judged may be one of many, so it sees no test case.
        search = partial(validation.validate, purpose="search")
        return replace(result, validate=run.step("validate", search, dataset, trained.candidates))
    if until != "promote":
        return result
    verdict = judge(run, dataset, trained.candidates)
    report = write_report(run, verdict)
    return replace(result, validate=verdict.validation, promote=verdict, report=str(report))
