"""The order of the stages, written once. A flow runs the same chain with each step as a task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from rlpipe.config.base import is_url
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.kinds.lookup import kind_named
from rlpipe.progress import Progress, silent
from rlpipe.stages import validate as validation
from rlpipe.stages.base import PolicyRef, Run, TrainingResult, policy_at
from rlpipe.stages.finetune import finetune
from rlpipe.stages.ingest import IngestResult
from rlpipe.stages.pretrain import pretrain
from rlpipe.stages.promote import PromotionResult, promote
from rlpipe.stages.report import write_report
from rlpipe.store.artifact import Artifact, is_relative_key
from rlpipe.store.registry import Registry
from rlpipe.store.remote import mirror
from rlpipe.store.store import open_store

CHAMPION = "champion"

Result = TypeVar("Result")


class Step(Protocol):
    """Carries out one stage: directly, with retries, or as a Prefect task."""

    def __call__(self, name: str, work: Callable[[], Result]) -> Result: ...


def directly(name: str, work: Callable[[], Result]) -> Result:
    return work()


@dataclass(frozen=True)
class RunResult:
    """Each stage's result, or None for a stage that was skipped."""

    ingest: IngestResult | None = None
    pretrain: TrainingResult | None = None
    finetune: TrainingResult | None = None
    validate: validation.ValidationResult | None = None
    promote: PromotionResult | None = None
    report: str | None = None


@dataclass(frozen=True)
class Route:
    """Which training stages a pipeline has, given the present champion."""

    pretrains: bool
    finetunes: bool
    start: PolicyRef | None = None
    """The policy that `finetune.from` names."""
    start_is_champion: bool = False


@dataclass(frozen=True)
class Trained:
    route: Route
    pretrain: TrainingResult | None
    finetune: TrainingResult | None

    @property
    def start(self) -> PolicyRef | None:
        return self.pretrain.checkpoint if self.pretrain else self.route.start

    @property
    def candidates(self) -> dict[str, PolicyRef]:
        policies = {
            "pretrained": None if self.route.start_is_champion else self.start,
            "finetuned": self.finetune.checkpoint if self.finetune else None,
        }
        return {name: policy for name, policy in policies.items() if policy}


def run_of(settings: PipelineSettings, progress: Progress = silent) -> Run:
    kind_named(settings.kind)  # Its extra may be missing.
    return Run(settings, open_store(settings.resolve(settings.store)), progress)


def route_of(run: Run) -> Route:
    settings = run.settings
    online = settings.finetune if settings.env else None
    afresh = Route(pretrains=settings.pretrain is not None, finetunes=online is not None)
    if online is None or online.start is None:
        return afresh
    champion = Registry(run.store, settings.name).champion()
    if online.start != CHAMPION:
        start = named_policy(run, settings.resolve(online.start))
    elif champion:
        start = PolicyRef(champion.policy, champion.record.weights, champion.record.origin)
    else:
        return afresh
    is_champion = champion is not None and champion.record.weights == start.content
    return Route(pretrains=False, finetunes=True, start=start, start_is_champion=is_champion)


def named_policy(run: Run, location: str) -> PolicyRef:
    """The checkpoint at a path or URL, with its lineage if this store made it."""
    policy = policy_at(mirror(location) if is_url(location) else location)
    reference = reference_of(policy.path.parent)
    manifest = run.store.manifest(reference) if is_relative_key(reference) else None
    if manifest and policy.content in manifest.files.values():
        return replace(policy, origin=reference)
    return policy


def reference_of(folder: Path) -> str:
    """What an artifact in this folder would be called."""
    return f"{folder.parent.name}/{folder.name}"


def train(run: Run, dataset: Artifact, step: Step = directly) -> Trained:
    route = route_of(run)
    offline = step("pretrain", lambda: pretrain(run, dataset)) if route.pretrains else None
    start = Trained(route, offline, None).start
    online = step("finetune", lambda: finetune(run, dataset, start)) if route.finetunes else None
    return Trained(route, offline, online)


def judge(
    run: Run, dataset: Artifact, candidates: dict[str, PolicyRef], step: Step = directly
) -> PromotionResult:
    scores = step("validate", lambda: validation.validate(run, dataset, candidates))
    return step("promote", lambda: promote(run, scores))


def after_ingest(run: Run, ingested: IngestResult, step: Step = directly) -> RunResult:
    """Every later stage, and the report."""
    dataset = ingested.artifact
    validation.check(run, dataset)
    trained = train(run, dataset, step)
    verdict = judge(run, dataset, trained.candidates, step)
    report = write_report(run, ingested, trained.pretrain, trained.finetune, verdict)
    return RunResult(
        ingest=ingested if run.settings.data else None,
        pretrain=trained.pretrain,
        finetune=trained.finetune,
        validate=verdict.validation,
        promote=verdict,
        report=str(report),
    )
