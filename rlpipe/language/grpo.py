"""Group relative policy optimization (Shao and others, 2024). Each term is a mean over tokens."""

import torch

from rlpipe.config.language import FinetuneGRPO
from rlpipe.language.groups import Groups
from rlpipe.language.objective import TextJob, TextObjective
from rlpipe.language.tokens import Texts, log_probs
from rlpipe.training.experience.driver import Source
from rlpipe.training.loss import Terms
from rlpipe.training.metrics import Metrics


class GRPOLoss(TextObjective):
    job: TextJob[FinetuneGRPO]

    def source(self, metrics: Metrics) -> Source:
        if self.job.settings.kl:
            self.remember_start()
        groups = Groups(self, metrics)
        return Source(groups, lambda *_: groups.latest)

    def forward(self, batch: Texts, with_actor: bool) -> Terms:
        settings, mask = self.job.settings, batch.response_mask
        current = log_probs(self.model.network, batch, settings.temperature)[mask]
        old, advantage = batch.old_log_prob[mask], batch.advantage[:, None].expand_as(mask)[mask]

        # L = −mean_t min(ρ_t A, clip(ρ_t, 1 ± ε) A), with ρ_t = π(y_t) / π_old(y_t)
        # and A = (r − mean r) / std r over the responses to one prompt
        ratio = (current - old.where(~old.isnan(), current.detach())).exp()
        clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
        loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
        terms = {"loss_actor": loss, "clip_fraction": (clipped != ratio).float().mean()}
        if settings.kl:
            # + β mean_t(q_t − log q_t − 1), with q_t = π_start(y_t) / π(y_t)
            log_q = batch.reference_log_prob[mask] - current
            kl = (log_q.expm1() - log_q).mean()
            terms |= {"loss_actor": loss + settings.kl * kl, "kl": kl}
        return terms


make_loss = GRPOLoss
