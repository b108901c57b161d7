"""Some candidates, their rivals, and the terms on which a pipeline measures and judges them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from rlpipe.config.control import EpisodicPipeline
from rlpipe.errors import InputError
from rlpipe.plugins import source_digest
from rlpipe.policy.header import Header, Label, read_header
from rlpipe.stages.base import PolicyRef, Run
from rlpipe.stages.fit import fit
from rlpipe.stages.terms import only_upgraded, terms_from
from rlpipe.store.artifact import Artifact, Recipe
from rlpipe.store.documents import digest_of
from rlpipe.store.registry import Promoted
from rlpipe.store.registry_records import Ledger, Verdict, Version
from rlpipe.validation.estimators import methods
from rlpipe.validation.evidence import BASELINE, CHAMPION
from rlpipe.validation.gate.baseline import Baseline
from rlpipe.validation.limits import limits_of
from rlpipe.validation.rounds import Contender, Evaluator

Purpose = Literal["gate", "search", "sweep"]
"""The last two choose among many runs, so they get the selection round alone, and no champion.

Their runs with one seed share their cases. A sweep has no baseline either.
"""
_JUDGING = {"env", "gamma", "gate", "limits", "simulator", "validation"}
_SAME_PERIOD = 0.1
"""The share by which the periods that were measured in two logs of one plant may differ."""


def has_own_networks(checkpoint: Path) -> bool:
    is_control = read_header(checkpoint, Label).kind == "control"
    return is_control and read_header(checkpoint, Header).network.factory is not None


def factory_changed(run: Run, champion: Promoted) -> bool:
    """Whether the code that made its networks is gone, so that they cannot be trained further."""
    if not (isinstance(run.settings, EpisodicPipeline) and has_own_networks(champion.policy)):
        return False
    factory = run.settings.network.factory
    if factory is None or factory != read_header(champion.policy, Header).network.factory:
        return True
    made = run.store.manifest(champion.record.origin) if champion.record.origin else None
    code = made.settings.get("code") if made else None
    return code is not None and source_digest(factory, "network.factory", run.settings) not in code


@dataclass(frozen=True)
class Contest:
    run: Run
    dataset: Artifact
    candidates: Mapping[str, PolicyRef]
    purpose: Purpose = "gate"

    def __post_init__(self) -> None:
        settings = self.run.settings
        methods.check(settings)
        for key in settings.gate.info.keys() - settings.validation.info:
            raise InputError(
                f"gate.info.{key} limits a value that is not measured. Add `{key}: last` or "
                f"`{key}: sum` to validation.info."
            )

    @property
    def contents(self) -> dict[str, str]:
        return {name: policy.content for name, policy in self.candidates.items()}

    @property
    def rolled_out(self) -> bool:
        return methods.method_of(self.run.settings) == methods.ROLLOUT

    @cached_property
    def simulator(self) -> Artifact | None:
        """The one in which an estimator may roll policies out."""
        if not methods.needs_simulator(self.run.settings):
            return None
        return fit(self.run, self.dataset).artifact

    @cached_property
    def baseline(self) -> Baseline | None:
        return Baseline.of(self.run.settings) if self.purpose != "sweep" else None

    @cached_property
    def protocol(self) -> dict[str, Any]:
        """Everything but the policies that decides the scores."""
        settings = self.run.settings
        limits = {name: each.as_json() for name, each in limits_of(settings).items()}
        if self.rolled_out:
            protocol = self.run.kind.protocol(self.dataset)
        else:
            protocol = methods.protocol(settings, self.dataset, self.simulator)
        return protocol | ({"limits": limits} if limits else {})

    @property
    def floors(self) -> dict[str, float]:
        scenarios = self.run.settings.validation.scenarios.items()
        return {name: each.min_return for name, each in scenarios if each.min_return is not None}

    @property
    def identity(self) -> str:
        return digest_of([self.contents, self.protocol])[:20]

    @cached_property
    def terms(self) -> str:
        gate = self.run.settings.gate.as_json("promote_on_estimate")
        if self.baseline and self.baseline.kind != "log":
            gate[BASELINE] = self.baseline.identity
        return terms_from(gate, self.floors, self.protocol)

    def same_terms(self, verdict: Verdict) -> bool:
        return verdict.terms == self.terms or only_upgraded(
            self.run, verdict.terms, verdict.validation, include=_JUDGING
        )

    @property
    def beside_log(self) -> bool:
        """Whether the baseline is the log's own returns, as no environment can roll it out."""
        return self.rolled_out and self.baseline is not None and self.baseline.kind == "log"

    def confirms(self, against_champion: bool) -> bool:
        """Whether a second test is held."""
        must_beat = self.run.settings.gate.must_beat_baseline is not False
        return against_champion or (must_beat and self.baseline is not None)

    def rival(self, ledger: Ledger) -> Version | None:
        """The champion, or the one of the time if these candidates have had their verdict."""
        if self.purpose != "gate":
            return None
        number, identity, terms = ledger.champion, self.identity, self.terms
        for entry, verdict in ledger.verdicts():
            reigns = entry.event == "promoted" and entry.champion == ledger.champion
            binds = verdict.terms == terms and ledger.stands(entry)
            if verdict.trial == identity and (reigns or binds):
                number = verdict.against
                break
        return None if number is None else ledger.version(number)

    def recipe(self, rival: Version | None) -> Recipe:
        settings = self.protocol | {
            "info": self.run.settings.validation.info,
            "purpose": self.purpose,
            "cases": self._cases_from,
        }
        if self.baseline:
            settings[BASELINE] = self.baseline.identity
        if self.beside_log:
            settings["log"] = self.dataset.content
        settings["confirmed"] = self.confirms(against_champion=rival is not None)
        parents = {name: each.origin for name, each in self.candidates.items() if each.origin}
        if self.simulator:
            parents["simulator"] = self.simulator.reference
        return Recipe(
            "validate",
            settings,
            self.contents | ({CHAMPION: rival.weights} if rival else {}),
            {"dataset": self.dataset.reference, **parents},
            revision=2 if self.rolled_out else methods.REVISION,
        )

    @property
    def _cases_from(self) -> list[str] | int:
        if self.purpose == "gate":
            return sorted(set(self.contents.values()))
        return self.run.settings.seed

    def evaluator(self) -> Evaluator:
        source = digest_of([self.purpose, self._cases_from])
        if self.rolled_out:
            return self.run.kind.evaluator(self.dataset.path, source)
        return methods.estimator(self.run.settings, self.dataset, self.simulator, source)

    def rivals(self, champion: Version | None) -> dict[str, Contender]:
        """Each is known to do this pipeline's task."""
        rivals: dict[str, Contender] = {}
        if self.baseline and not self.beside_log:
            rivals[BASELINE] = contender = self.baseline.contender(self.dataset.path)
            if isinstance(contender, Path) and (problem := self.misfit(contender, "the baseline")):
                raise InputError(f"gate.baseline does not fit this pipeline: {problem}.")
        if champion:
            rivals[CHAMPION] = self.checkpoint_of(champion)
        return rivals

    def checkpoint_of(self, champion: Version) -> Path:
        """Its ONNX file instead, if the user's factory made its networks and may have changed."""
        registry = self.run.registry
        policy = registry.policy(champion)
        if problem := self._other_task(champion) or self.misfit(policy, "the champion"):
            raise InputError(
                f"The champion of {registry.name!r} (version {champion.number}) is from another "
                f"task: {problem}. Give this pipeline a `name` of its own, or retire the champion "
                "with `rlpipe rollback --to baseline`."
            )
        return registry.onnx(champion) if champion.onnx and has_own_networks(policy) else policy

    def _other_task(self, champion: Version) -> str | None:
        task, store = self.run.kind.task(), self.run.store
        if task and champion.task and task != champion.task:
            return f"it was validated on {champion.task}, and this pipeline runs {task}"
        learned_from = store.manifest(champion.dataset)
        if learned_from and (problem := self._other_pace(learned_from.summary.get("period"))):
            return problem
        validated = store.manifest(champion.lineage[0]) if champion.lineage else None
        envs = validated and validated.settings.get("env"), self.run.kind.env_identity()
        skips = [env.get("frame_skip", 1) for env in envs if isinstance(env, dict)]
        if len(set(skips)) > 1:
            return f"it acts with `env.frame_skip` at {skips[0]}, and this pipeline at {skips[1]}"
        return None

    def misfit(self, policy: Path, label: str) -> str | None:
        ours = self.run.settings.kind
        if (kind := read_header(policy, Label).kind) != ours:
            return f"{label} is of `kind: {kind}`, and this pipeline of `kind: {ours}`"
        period = read_header(policy, Header).spaces.action.period if kind == "control" else None
        return self._other_pace(period) or self.run.kind.misfit(policy, label, self.dataset.path)

    def _other_pace(self, period: float | None) -> str | None:
        now = self.dataset.manifest.summary.get("period")
        if period and now and not math.isclose(period, now, rel_tol=_SAME_PERIOD):
            return f"it acts once in {period:g} s, and this log's period is {now:g} s"
        return None
