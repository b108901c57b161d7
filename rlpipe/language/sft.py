"""Supervised learning on the log's better responses.

L = −mean_t log π(y_t | x, y_<t), over the responses' tokens
"""

import numpy as np

from rlpipe.config.language import PretrainSFT
from rlpipe.errors import InputError
from rlpipe.language.corpus import Line, lines_for
from rlpipe.language.objective import TextJob, TextObjective
from rlpipe.language.tokens import Texts, check_length, log_probs, prompt_ids, response_ids
from rlpipe.training.experience.driver import BatchSource, Ticks
from rlpipe.training.loss import Terms
from rlpipe.training.metrics import Metrics


class SFTLoss(TextObjective):
    job: TextJob[PretrainSFT]

    def forward(self, batch: Texts, with_actor: bool) -> Terms:
        total = log_probs(self.model.network, batch).sum()
        return {"loss_actor": -total / batch.response_mask.sum()}

    def source(self, metrics: Metrics) -> BatchSource:
        job, model, settings = self.job, self.model, self.job.settings
        lines = better_responses(lines_for(None, job.lines, job.pipeline.holdout), settings.keep)
        prompts = prompt_ids(model, [line.prompt for line in lines])
        responses = response_ids(model, [str(line.response) for line in lines])
        for line, prompt, response in zip(lines, prompts, responses, strict=True):
            check_length(model, line.prompt, len(prompt) + len(response), "its response")

        def sample(update: int, frames: int) -> Texts:
            random = np.random.default_rng([job.seed, update])
            size = settings.batch_size
            rows = random.choice(len(lines), size, replace=size > len(lines))
            return Texts.padded(
                model, [prompts[row] for row in rows], [responses[row] for row in rows]
            )

        return BatchSource(Ticks(0, settings.steps, most=1), sample)


def better_responses(lines: list[Line], keep: float) -> list[Line]:
    """Ties stay together. So where most responses fail alike, the lowest reward is left out."""
    answered = [line for line in lines if line.response is not None]
    if not answered:
        raise InputError(
            "No prompt outside the held-out ones has a response to learn from. Name its key in "
            "data.columns.response, or set `pretrain: null`."
        )
    rewards = np.array([line.reward for line in answered])
    kept = rewards >= np.sort(rewards)[-max(1, round(keep * len(rewards)))]
    if keep < 1 and rewards.min() < rewards.max():
        kept &= rewards > rewards.min()
    return [line for line, wanted in zip(answered, kept, strict=True) if wanted]


make_loss = SFTLoss
