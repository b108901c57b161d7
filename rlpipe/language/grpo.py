"""Group relative policy optimization (Shao and others, 2024), on TorchRL's `GRPOLoss`.

A = (r − mean r) / std r, over the responses to one prompt
L = −mean_t min(ρ_t A, clip(ρ_t, 1 ± ε) A) + β mean_t(q_t − log q_t − 1)
ρ_t = π(y_t) / π_old(y_t) and q_t = π_start(y_t) / π(y_t)
"""

from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.objectives import llm

from rlpipe.config.language import FinetuneGRPO
from rlpipe.language.groups import Groups
from rlpipe.language.objective import TextJob, TextObjective
from rlpipe.language.tokens import Texts, log_probs
from rlpipe.training.experience.driver import Source
from rlpipe.training.loss import Terms
from rlpipe.training.metrics import Metrics


class _Scored:
    """Stands in for TorchRL's wrapper of a model, which makes logits for every prompt's tokens."""

    def get_dist(self, tokens: TensorDictBase, logits_key: str) -> Any:
        current = tokens["current"]
        return SimpleNamespace(log_prob=lambda _: current, mask=torch.ones_like(current).bool())


class GRPOLoss(TextObjective):
    theirs: Any

    def __init__(self, job: TextJob[FinetuneGRPO]) -> None:
        super().__init__(job)
        settings = job.settings
        self._temperature = settings.temperature
        if settings.kl:
            self.remember_start()
        # Not as a submodule: it holds nothing to save.
        self.__dict__["theirs"] = llm.GRPOLoss(
            _Scored(),
            clip_epsilon=settings.clip,
            entropy_bonus=False,
            kl_to_ref_coeff=settings.kl,
            device=torch.device(job.runtime.device),
        )

    def source(self, metrics: Metrics) -> Source:
        groups = Groups(self, metrics)
        return Source(groups, lambda *_: groups.latest)

    def forward(self, batch: Texts, with_actor: bool) -> Terms:
        current, mask = log_probs(self.model.network, batch, self._temperature), batch.response_mask
        old = batch.old_log_prob.where(~batch.old_log_prob.isnan(), current.detach())
        # Each token goes in as a sequence of its own, since TorchRL's KL would count padding.
        columns = {
            "current": current,
            ("tokens", "full"): batch.response,
            ("log_probs", "full"): old,
            ("next", "ref_log_probs", "full"): batch.reference_log_prob,
            "advantage": batch.advantage[:, None, None].expand(*mask.shape, 1),
        }
        tokens: Any = {key: values[mask].unsqueeze(1) for key, values in columns.items()}
        given = self.theirs(TensorDict(tokens, [int(mask.sum())]))
        terms = {"loss_actor": given.loss_objective, "clip_fraction": given.clip_fraction}
        if given.loss_kl_to_ref is not None:
            terms |= {
                "loss_actor": given.loss_objective + given.loss_kl_to_ref,
                "kl": given.kl_to_ref,
            }
        return terms


make_loss = GRPOLoss
