"""What supervised learning and GRPO share: LoRA, mixed precision and gradient accumulation."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rlpipe.config.language import LoraSettings
from rlpipe.language.model import LanguageModel, save_model
from rlpipe.language.tokens import Texts
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.compute.gradients import Gradients, Values
from rlpipe.training.compute.plan import ResolvedRuntime
from rlpipe.training.loss import Objective, ParameterGroup


class TextObjective(Objective):
    """Each term is a mean over the responses' tokens. Only the weights that it trains are saved."""

    batch_type: ClassVar[Any] = Texts
    traceable = False

    def __init__(
        self,
        model: LanguageModel,
        lora: LoraSettings | None,
        plan: ResolvedRuntime,
        micro_batch: int,
    ) -> None:
        super().__init__(model.header.steps)
        self.model, self.micro_batch, self._plan = model, micro_batch, plan
        if lora:
            config = peft.LoraConfig(
                r=lora.rank,
                lora_alpha=lora.alpha,
                target_modules="all-linear",
                fan_in_fan_out=any(isinstance(each, Conv1D) for each in model.network.modules()),
            )
            peft.inject_adapter_in_model(config, model.network)
        network = model.network.to(plan.device).eval()
        self._adapted: dict[str, Any] = {
            n: m for n, m in network.named_modules() if isinstance(m, LoraLayer)
        }
        self._names = [name for name, weight in network.named_parameters() if weight.requires_grad]
        self.trained = torch.nn.ParameterList(map(network.get_parameter, self._names))
        self.parts["actor"] = ParameterGroup(list(self.trained), clip_norm=1.0)
        self._start: list[Any] = []  # in a list, to be no submodule

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The weights and their optimizer stay in float32."""
        device = torch.device(self._plan.device).type
        return torch.autocast(device, torch.bfloat16, self._plan.precision == "bfloat16")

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
        for piece in batch.split(self._loss.micro_batch):
            share = piece.response_mask.sum() / batch.response_mask.sum()
            with self._loss.precision():
                terms = self._loss(piece, with_actor)
            (share * terms["loss_actor"]).backward()
            for name, term in terms.items():
                totals[name] += share * term.detach()
        return tuple(totals), torch.stack(list(totals.values()))
