"""What a language model's trainer factory is given, and the assembly that both share."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rlpipe.config.language import FinetuneGRPO, LanguagePipeline, PretrainSFT
from rlpipe.language.corpus import Line, prompts_for, read_corpus
from rlpipe.language.evaluator import judged, some_of
from rlpipe.language.model import LanguageModel, from_source, load_model
from rlpipe.language.objective import AccumulatedGradients, TextObjective
from rlpipe.language.policy import LanguagePolicy
from rlpipe.language.reward import Reward
from rlpipe.language.tokens import Texts, prompt_ids
from rlpipe.seeds import derive_seed
from rlpipe.training.compute.plan import ResolvedRuntime, plan_for_a_model
from rlpipe.training.experience.driver import Driver
from rlpipe.training.hooks.base import Curve, Logbook
from rlpipe.training.hooks.listed import add_listed_hooks
from rlpipe.training.metrics import Metrics
from rlpipe.training.stepper import Stepper
from rlpipe.training.trainer import Trainer

TextSection = PretrainSFT | FinetuneGRPO


@dataclass(frozen=True)
class TextJob:
    pipeline: LanguagePipeline
    model: LanguageModel
    lines: list[Line]
    """The held-out ones too."""
    plan: ResolvedRuntime
    seed: int


@contextlib.contextmanager
def trainer_for(
    settings: LanguagePipeline,
    section: TextSection,
    dataset: Path,
    start: Path | None,
    recorded: ResolvedRuntime | None,
) -> Iterator[Trainer]:
    plan, lines = plan_for_a_model(settings.runtime, recorded), read_corpus(dataset)
    with plan.applied(derive_seed(settings.seed, section.stage, "torch")):
        most = settings.env.max_new_tokens
        if start:
            model = load_model(start, algorithm=section.algorithm, max_new_tokens=most)
        else:
            model = from_source(settings.network, section.algorithm, most)
        prompt_ids(model, [line.prompt for line in lines])  # none may turn out too long later
        job = TextJob(settings, model, lines, plan, derive_seed(settings.seed, section.stage))
        algorithm = importlib.import_module(f"rlpipe.language.{section.algorithm}")
        trainer: Trainer = algorithm.make_trainer(job, section)
        add_listed_hooks(trainer, section, None, settings.seed)
        yield trainer


def assemble(
    job: TextJob,
    section: TextSection,
    loss: TextObjective,
    driver: Driver,
    sample: Callable[[int, int], Texts],
    metrics: Metrics,
) -> Trainer:
    trainer = Trainer(
        loss=loss,
        stepper=Stepper(loss, AccumulatedGradients(loss), section, job.plan, metrics),
        collector=driver,
        total_frames=section.ticks,
        updates_due=section.updates_due,
        sample=sample,
        metrics=metrics,
    )
    Logbook(trainer, 0.0, least_interval=1).register(trainer, "logbook")
    if section.eval_interval:
        settings = job.pipeline
        # The curve may steer, by `patience`, so it stays off the prompts of the verdict.
        prompts = prompts_for("selection", job.lines, settings.holdout)
        cases, reward = some_of(prompts, section.eval_episodes, settings.seed), Reward(settings.env)

        def mean_reward() -> float:
            return fmean(s["reward"] for s in judged(LanguagePolicy(job.model), cases, reward))

        Curve(trainer, section, mean_reward).register(trainer, "curve")
    return trainer
