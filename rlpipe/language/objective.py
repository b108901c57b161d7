"""What supervised learning and GRPO share: LoRA, mixed precision and gradient accumulation."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, TypeVar

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rlpipe.config.language import FinetuneGRPO, LanguagePipeline, PretrainSFT
from rlpipe.language.corpus import Line, prompts_for, read_corpus
from rlpipe.language.evaluator import judged, some_of
from rlpipe.language.model import LanguageModel, from_source, load_model, save_model
from rlpipe.language.reward import Reward
from rlpipe.language.tokens import LanguagePolicy, Texts, prompt_ids
from rlpipe.policy.agent import frozen_copy
from rlpipe.seeds import derive_seed
from rlpipe.training.build import assemble, make_loss
from rlpipe.training.compute.plan import ResolvedRuntime, plan_for_a_model
from rlpipe.training.gradients import Gradients, Values
from rlpipe.training.handoff import Inputs
from rlpipe.training.hooks.evaluation import Curve
from rlpipe.training.hooks.usual import CollapseCheck, Logbook
from rlpipe.training.loss import Objective, ParameterGroup
from rlpipe.training.trainer import Hook, Trainer

Section = TypeVar("Section", bound=PretrainSFT | FinetuneGRPO)


@dataclass(frozen=True)
class TextJob(Generic[Section]):
    pipeline: LanguagePipeline
    settings: Section
    model: LanguageModel
    lines: list[Line]
    """The held-out ones too."""
    runtime: ResolvedRuntime

    @property
    def seed(self) -> int:
        return derive_seed(self.pipeline.seed, self.settings.stage)


class TextObjective(Objective):
    """Each term is a mean over the responses' tokens. Only the weights that it trains are saved."""

    batch_type = Texts

    def __init__(self, job: TextJob[Any]) -> None:
        model, lora = job.model, job.pipeline.network.lora
        super().__init__(model.header.steps)
        self.job, self.model = job, model
        if lora:
            config = peft.LoraConfig(
                r=lora.rank,
                lora_alpha=lora.alpha,
                target_modules="all-linear",
                fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.network.modules()),
            )
            peft.inject_adapter_in_model(config, model.network)
        network = model.network.to(job.runtime.device).eval()
        self._adapted: dict[str, Any] = {
            n: m for n, m in network.named_modules() if isinstance(m, LoraLayer)
        }
        self._names = [name for name, weight in network.named_parameters() if weight.requires_grad]
        self.trained = torch.nn.ParameterList(map(network.get_parameter, self._names))
        self.groups["actor"] = ParameterGroup(list(self.trained), clip_norm=1.0)
        self._start: list[Any] = []  # in a list, to be no submodule

    def hooks(self) -> dict[str, Hook]:
        pipeline, section = self.job.pipeline, self.job.settings
        hooks: dict[str, Hook] = {"logbook": Logbook(0.0, least_interval=1)}
        if section.eval_interval:
            # The curve may steer, by `patience`, so it stays off the prompts of the verdict.
            prompts = prompts_for("selection", self.job.lines, pipeline.holdout)
            cases = some_of(prompts, section.eval_episodes, pipeline.seed)
            policy, reward = LanguagePolicy(self.model), Reward(pipeline.env)
            hooks["curve"] = Curve(
                section,
                lambda _: {"return": fmean(s["reward"] for s in judged(policy, cases, reward))},
            )
            if isinstance(section, PretrainSFT):
                rewards = [line.reward for line in self.job.lines if line.reward is not None]
                hooks["collapse"] = CollapseCheck(rewards)
        return hooks

    @property
    def can_be_shared(self) -> bool:
        return True

    def weight_of(self, batch: Texts) -> float:
        return float(batch.response_mask.sum())

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The weights and their optimizer stay in float32."""
        device = torch.device(self.job.runtime.device).type
        return torch.autocast(device, torch.bfloat16, self.job.runtime.precision == "bfloat16")

    def remember_start(self) -> None:
        if not self._adapted:
            self._start.append(frozen_copy(self.model.network))

    @contextlib.contextmanager
    def at_start(self) -> Iterator[Any]:
        """The network as the stage got it. With LoRA that needs no second copy."""
        for layer in self._adapted.values():
            layer.enable_adapters(False)
        try:
            yield self.model.network if self._adapted else self._start[0]
        finally:
            for layer in self._adapted.values():
                layer.enable_adapters(True)

    def weights(self) -> dict[str, Tensor]:
        return {name: w.detach() for name, w in zip(self._names, self.trained, strict=True)}

    @torch.no_grad()
    def save(self, path: Path, weights: dict[str, Tensor], step: int) -> None:
        """LoRA's additions are merged, so that every checkpoint is a whole plain model."""
        network = self.model.network
        whole = {name: weight.cpu() for name, weight in network.named_parameters()}
        whole |= {name: weight.cpu() for name, weight in weights.items()}
        stored = network.state_dict()
        whole |= {name: buffer for name, buffer in network.named_buffers() if name in stored}
        for name, layer in self._adapted.items():
            down, up = (whole.pop(f"{name}.lora_{side}.default.weight") for side in "AB")
            addition = up @ down * layer.scaling["default"]
            whole[f"{name}.base_layer.weight"] = whole[f"{name}.base_layer.weight"] + (
                addition.T if layer.fan_in_fan_out else addition
            )
        plain = {name.replace(".base_layer.", "."): weight for name, weight in whole.items()}
        header = self.model.header.model_copy(update={"steps": self.steps_before + step})
        save_model(path, header, plain, self.model.tokenizer)


class AccumulatedGradients(Gradients):
    _loss: TextObjective

    def __call__(self, batch: Any, with_actor: bool) -> Values:
        totals: defaultdict[str, Any] = defaultdict(float)
        for piece in batch.split(self._loss.job.settings.micro_batch):
            share = piece.response_mask.sum() / batch.response_mask.sum()
            with self._loss.precision():
                terms = self._loss(piece, with_actor)
            (share * terms["loss_actor"]).backward()
            for name, term in terms.items():
                totals[name] += share * term.detach()
        return tuple(totals), torch.stack(list(totals.values()))


def build_trainer(
    pipeline: LanguagePipeline, section: PretrainSFT | FinetuneGRPO, inputs: Inputs
) -> Trainer:
    runtime, lines = plan_for_a_model(pipeline.runtime, inputs.runtime), read_corpus(inputs.dataset)
    with runtime.applied(derive_seed(pipeline.seed, section.stage, "torch")) as context:
        most = pipeline.env.max_new_tokens
        if inputs.start:
            model = load_model(inputs.start, algorithm=section.algorithm, max_new_tokens=most)
        else:
            model = from_source(pipeline.network, section.algorithm, most)
        prompt_ids(model, [line.prompt for line in lines])  # none may turn out too long later
        loss = make_loss(TextJob(pipeline, section, model, lines, runtime))
        return assemble(loss, AccumulatedGradients(loss), section, context, {})
