"""Proximal policy optimization (Schulman and others, 2017), on TorchRL's `ClipPPOLoss`.

L_π = −E[min(ρ A, clip(ρ, 1 ± ε) A)] − w H(π), with ρ = π(a|s) / π_proximal(a|s)
L_V = E[(V(s) − λ-return)²]

The proximal policy is the one that collected or, as in PPO-EWMA (Hilton, Cobbe and Schulman,
2022), a moving average of the actor.
"""

from torchrl import objectives

from rlpipe.algorithms.on_policy import OnPolicyLoss, assemble_on_policy
from rlpipe.config.on_policy import FinetunePPO
from rlpipe.policy.agent import frozen_copy
from rlpipe.training.job import Job
from rlpipe.training.loss import TargetNetwork
from rlpipe.training.trainer import Trainer

LARGEST_RATIO = 100.0


def make_trainer(job: Job[FinetunePPO]) -> Trainer:
    settings, rate = job.settings, job.settings.proximal_rate
    loss = OnPolicyLoss(
        job,
        objectives.ClipPPOLoss,
        proximal=frozen_copy(job.agent.actor) if rate else None,
        delay_actor=bool(rate),
        max_importance_ratio=LARGEST_RATIO if rate else None,
        clip_epsilon=settings.clip,
        entropy_coeff=settings.entropy_weight,
        log_explained_variance=False,
    )
    # TorchRL's own looks whether it is finite, for which a GPU would have to wait. Ours always is.
    loss.theirs._get_entropy = lambda drawn, adv_shape: drawn.entropy()[..., None]
    if rate:
        loss.followers.append(TargetNetwork("actor", loss.proximal, rate))
    return assemble_on_policy(job, loss)
