"""What PPO, A2C and REINFORCE have in common: rollouts, their advantages, and epochs."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor
from torch.distributions import Distribution
from torchrl.objectives.value.functional import generalized_advantage_estimate

from rlpipe.config.on_policy import OnPolicySettings
from rlpipe.training.borrowed import BorrowedLoss, StandIn
from rlpipe.training.experience.batch import Experience
from rlpipe.training.experience.replay import OnlineReplay
from rlpipe.training.job import Job, log_replay, make_collector, trainer_of
from rlpipe.training.loss import ParameterGroup, Terms
from rlpipe.training.metrics import Metrics
from rlpipe.training.trainer import Trainer

CLIP_NORM = 0.5


class _PolicyStandIn(StandIn):
    log_prob_keys = ("action_log_prob",)
    dist_sample_keys = ("action",)

    def __init__(self, actor: Any, proximal: Any) -> None:
        super().__init__(["observation"], [], list)
        self._actors = {"live": actor, "target": proximal}

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        drawn: Distribution = self._actors[self.role].distribution(tensordict["observation"])
        return drawn


class OnPolicyLoss(BorrowedLoss):
    """On `kind`, one of TorchRL's policy gradient losses."""

    batch_type = Experience

    def __init__(
        self, job: Job[OnPolicySettings], kind: Any, proximal: Any = None, **options: Any
    ) -> None:
        super().__init__(job.agent)
        agent, self.proximal = job.agent, proximal
        for name, network in (("actor", agent.actor), ("value", agent.value)):
            self.parts[name] = ParameterGroup(
                list(network.parameters()), "linear", clip_norm=CLIP_NORM
            )
        value = TensorDictModule(
            lambda s: agent.value(s)[:, None], ["observation"], ["state_value"]
        )
        actor = _PolicyStandIn(agent.actor, proximal)
        functional = proximal is not None  # only a target needs TorchRL's swapping of weights
        self.borrow(kind(actor, value, loss_critic_type="l2", functional=functional, **options))

    def forward(self, batch: Experience, with_actor: bool) -> Terms:
        terms: Terms = {}
        for name, term in self.theirs(batch.as_tensordict()).items():
            if name in ("loss_critic", "loss_value"):
                terms["loss_value"] = term
            elif name.startswith("loss_"):
                terms["loss_actor"] = terms.get("loss_actor", 0) + term
            elif name in ("entropy", "clip_fraction", "kl_approx"):
                terms[name] = term
        return terms


class Rollouts:
    """A rollout's updates all fall into the tick that completes it, so nothing needs saving."""

    def __init__(self, job: Job[OnPolicySettings], replay: OnlineReplay) -> None:
        self._settings, self._agent, self._replay = job.settings, job.agent, replay
        self._seed = job.seed_for("epochs")
        self._rollout: Experience | None = None
        self._batches: list[Tensor] = []

    def sample(self, update: int, frames: int) -> Experience:
        settings = self._settings
        epoch, place = divmod(update, settings.batches)
        if place == 0:
            if epoch % settings.epochs == 0:
                self._rollout = self._estimate()
            order = np.random.default_rng([self._seed, epoch]).permutation(settings.rollout)
            rows = torch.from_numpy(order).to(self._agent.scaler.mean.device)
            self._batches = list(rows.tensor_split(settings.batches))
        assert self._rollout is not None
        return Experience._make(field[self._batches[place]] for field in self._rollout)

    @torch.no_grad()
    def _estimate(self) -> Experience:
        """A time limit ends the sum of advantages, but still bootstraps."""
        agent, settings = self._agent, self._settings
        batch, last = self._replay.latest(settings.rollout)
        columns = (
            agent.value(batch.observation),
            agent.value(batch.next_observation),
            batch.reward,
            last,
            batch.discount == 0,
        )
        estimates = generalized_advantage_estimate(
            agent.header.gamma,
            settings.gae_lambda,
            *(column.view(-1, settings.envs, 1).transpose(0, 1) for column in columns),
        )
        advantage, target = (each.transpose(0, 1).reshape(-1, 1) for each in estimates)
        if settings.normalize_advantage and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        drawn = agent.actor.drawn(batch.action)
        log_prob = agent.actor.distribution(batch.observation).log_prob(drawn)
        return Experience(batch.observation, drawn, log_prob, advantage, target)


def assemble_on_policy(job: Job[OnPolicySettings], loss: OnPolicyLoss) -> Trainer:
    if not job.pretrained:
        log_replay(job, n_step=1)
    collector = make_collector(job, loss, n_step=1)
    return trainer_of(job, loss, collector, Rollouts(job, collector.replay).sample, Metrics())
