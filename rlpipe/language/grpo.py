"""Group relative policy optimization (Shao and others, 2024). Each term is a mean over tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlpipe.config.language import FinetuneGRPO
from rlpipe.language.corpus import prompts_for
from rlpipe.language.objective import TextJob, TextObjective
from rlpipe.language.reward import Reward
from rlpipe.language.tokens import Texts, log_probs, prompt_ids, respond, text_of
from rlpipe.seeds import derive_seed
from rlpipe.training.experience.driver import BatchSource, Driver
from rlpipe.training.loss import Terms
from rlpipe.training.metrics import Metrics


def advantages(rewards: Tensor, group_size: int) -> Tensor:
    groups = rewards.double().view(-1, group_size)
    centred = groups - groups.mean(1, keepdim=True)
    return (centred / (groups.std(1, keepdim=True) + 1e-8)).flatten().float()


class Groups(Driver):
    latest: Texts

    def __init__(self, loss: TextObjective, metrics: Metrics) -> None:
        job: TextJob[FinetuneGRPO] = loss.job
        self._job, self._settings, self._loss, self._metrics = job, job.settings, loss, metrics
        self._prompts = prompts_for(None, job.lines, job.pipeline.holdout)
        self._reward = Reward(job.pipeline.env)
        self._keys = {role: key or role for role, key in job.pipeline.data.columns}
        self._drawn: list[bytes] = []

    def __iter__(self) -> Iterator[TensorDictBase]:
        while len(self._drawn) < self._settings.frames:
            rewards = self._draw()
            yield TensorDict({"next": {"reward": rewards[:, None].float()}}, [len(rewards)])

    def _draw(self) -> Tensor:
        settings, model = self._settings, self._job.model
        # Seeded by the frame, so a batch that failed is drawn again the same.
        seed = derive_seed(self._job.seed, len(self._drawn))
        torch.manual_seed(seed)
        wanted, have = settings.batch_size // settings.group_size, len(self._prompts)
        chosen = np.random.default_rng(seed).choice(have, wanted, replace=wanted > have)
        lines = [self._prompts[index] for index in chosen.repeat(settings.group_size)]
        prompts = prompt_ids(model, [line.prompt for line in lines])
        with self._loss.precision():
            responses = respond(model, prompts, settings.micro_batch, settings.temperature)
        answers = [text_of(model, response) for response in responses]
        scores = [self._reward(*case)["reward"] for case in zip(lines, answers, strict=True)]
        rewards = torch.tensor(scores, dtype=torch.float64)
        texts = Texts.padded(model, prompts, responses)
        texts = texts._replace(
            advantage=advantages(rewards, settings.group_size).to(texts.advantage)
        )
        if settings.epochs > 1:
            texts = texts._replace(old_log_prob=self._scored(model.network, texts))
        if settings.kl:
            with self._loss.at_start() as network:
                texts = texts._replace(reference_log_prob=self._scored(network, texts))
        self.latest = texts
        for line, answer, score in zip(lines, answers, scores, strict=True):
            values = {"prompt": line.prompt, "response": answer, "reward": score}
            row = line.fields | {self._keys[role]: value for role, value in values.items()}
            self._drawn.append(json.dumps(row).encode() + b"\n")
        self._metrics.add("collected_return", sum(scores), len(scores))
        self._metrics.add("collected_length", sum(map(len, responses)), len(responses))
        return rewards

    @torch.no_grad()
    def _scored(self, network: Any, texts: Texts) -> Tensor:
        settings = self._settings
        with self._loss.precision():
            pieces = texts.split(settings.micro_batch)
            return torch.cat([log_probs(network, piece, settings.temperature) for piece in pieces])

    def frames_since(self, step: int) -> bytes:
        return b"".join(self._drawn[step:])

    def take_back(self, chunk: bytes) -> None:
        self._drawn += chunk.splitlines(keepends=True)

    def write_frames(self, folder: Path) -> None:
        folder.mkdir()
        (folder / "responses.jsonl").write_bytes(self.frames_since(0))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Its frames are all its state."""


class GRPOLoss(TextObjective):
    job: TextJob[FinetuneGRPO]

    def source(self, metrics: Metrics) -> BatchSource:
        if self.job.settings.kl:
            self.remember_start()
        groups = Groups(self, metrics)
        return BatchSource(groups, lambda *_: groups.latest)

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
