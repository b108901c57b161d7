"""The work that speed.py times, in TorchRL's own trainer, d3rlpy and SBX. Needs no rlpipe.

An update includes drawing the batch, every optimizer step and the target update. CQL draws 10
actions from each of its three sources. As in rlpipe, layer norm is for critics and values alone.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

ROWS, OBS, ACT, BATCH = 100_000, 17, 6, 256
SBX_UPDATES = 20


def torchrl_update(algorithm: str, width: int, layer_norm: bool) -> Callable[[], object]:
    """TorchRL's own loss, replay buffer and trainer, as its documentation sets them up."""
    from tensordict import TensorDict
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.data import Bounded, LazyTensorStorage, TensorDictReplayBuffer
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
    from torchrl.objectives import CQLLoss, IQLLoss, SACLoss, SoftUpdate
    from torchrl.trainers.algorithms.offline_to_online import OfflineToOnlineTrainer

    def mlp(inputs: int, outputs: int, normed: bool = layer_norm) -> MLP:
        return MLP(
            inputs,
            outputs,
            num_cells=[width, width],
            activation_class=torch.nn.ReLU,
            norm_class=torch.nn.LayerNorm if normed else None,
            norm_kwargs={"normalized_shape": width, "elementwise_affine": False},
        )

    head = torch.nn.Sequential(mlp(OBS, 2 * ACT, normed=False), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-1, 1, (ACT,)),
        distribution_class=TanhNormal,
    )
    critic = ValueOperator(mlp(OBS + ACT, 1), in_keys=["observation", "action"])
    if algorithm == "iql":
        value = ValueOperator(mlp(OBS, 1), in_keys=["observation"])
        loss = IQLLoss(actor, critic, value, loss_function="l2", temperature=3.0, expectile=0.7)
    else:
        loss = {"cql": CQLLoss, "sac": SACLoss}[algorithm](actor, critic, loss_function="l2")
    loss.make_value_estimator(gamma=0.99)

    never = torch.zeros(ROWS, 1, dtype=torch.bool)
    following = {
        "observation": torch.randn(ROWS, OBS),
        "reward": torch.randn(ROWS, 1),
        "done": never,
        "terminated": never,
    }
    rows = {
        "observation": torch.randn(ROWS, OBS),
        "action": torch.rand(ROWS, ACT) * 1.98 - 0.99,
        "next": following,
    }
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(ROWS), batch_size=BATCH)
    buffer.extend(TensorDict(rows, [ROWS]))
    trainer = OfflineToOnlineTrainer(
        loss_module=loss,
        replay_buffer=buffer,
        optimizer=torch.optim.Adam(loss.parameters(), lr=3e-4),
        target_net_updater=SoftUpdate(loss, tau=0.005),
        progress_bar=False,
        enable_logging=False,
    )
    return trainer.update


def d3rlpy_update(algorithm: str, width: int, layer_norm: bool) -> Callable[[], object]:
    """d3rlpy's sample-and-update pair, which is the body of its fit loop."""
    import d3rlpy

    rng = np.random.default_rng(0)
    dataset = d3rlpy.dataset.MDPDataset(
        observations=rng.standard_normal((ROWS, OBS), dtype=np.float32),
        actions=rng.uniform(-0.99, 0.99, (ROWS, ACT)).astype(np.float32),
        rewards=rng.standard_normal(ROWS, dtype=np.float32),
        terminals=np.zeros(ROWS, dtype=np.float32),
        timeouts=(np.arange(ROWS) % 1000 == 999).astype(np.float32),
    )
    plain = d3rlpy.models.VectorEncoderFactory([width, width])
    encoder = d3rlpy.models.VectorEncoderFactory([width, width], use_layer_norm=layer_norm)
    options = {"actor_encoder_factory": plain, "critic_encoder_factory": encoder}
    if algorithm == "iql":
        options["value_encoder_factory"] = encoder
    configs = {"iql": "IQLConfig", "cql": "CQLConfig", "sac": "SACConfig"}
    learner = getattr(d3rlpy.algos, configs[algorithm])(batch_size=BATCH, **options).create()
    learner.build_with_dataset(dataset)
    return lambda: learner.update(dataset.sample_transition_batch(BATCH))


def sbx_sac(env: object, log: Mapping[str, np.ndarray], **settings: object) -> Any:
    """SBX's SAC, with a log in its replay buffer."""
    import sbx
    from stable_baselines3.common.logger import Logger

    model = sbx.SAC("MlpPolicy", env, learning_starts=0, **settings)
    model.set_logger(Logger(None, []))
    buffer = model.replay_buffer
    for name, values in log.items():
        getattr(buffer, name)[: len(values), 0] = values
    buffer.pos = len(log["rewards"])
    return model


def sbx_update(algorithm: str, width: int, layer_norm: bool) -> Callable[[], object]:
    """SBX_UPDATES of them, which it makes in one compiled call. It has SAC alone."""
    import gymnasium as gym

    env, rng = gym.Env(), np.random.default_rng(0)
    env.observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS,))
    env.action_space = gym.spaces.Box(-1, 1, (ACT,))
    log = {name: rng.standard_normal((ROWS, OBS)) for name in ("observations", "next_observations")}
    log |= {"actions": rng.uniform(-0.99, 0.99, (ROWS, ACT)), "rewards": rng.standard_normal(ROWS)}
    model = sbx_sac(env, log, policy_kwargs={"net_arch": [width] * 2, "layer_norm": layer_norm})
    return lambda: model.train(SBX_UPDATES, BATCH)


def ms_per_call(update: Callable[[], object], seconds: float) -> float:
    """In CPU time: the median of three blocks that take `seconds` in all, after the first calls."""
    blocks = []
    for _ in range(4):
        calls, start = 0, time.process_time()
        while time.process_time() - start < seconds / 3:
            update()
            calls += 1
        blocks.append((time.process_time() - start) * 1000 / calls)
    return statistics.median(blocks[1:])


def d3rlpy_run(env_id: str, log: str, steps: int) -> float:
    """Seconds for IQL offline and then online, which plays 5 episodes in every 2,000 frames."""
    import d3rlpy
    import gymnasium as gym
    import h5py

    def play(learner: d3rlpy.algos.IQL, _: int, step: int) -> None:
        if step % 2_000 == 0:
            d3rlpy.metrics.evaluate_qlearning_with_environment(learner, gym.make(env_id), 5)

    began = time.perf_counter()
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    with h5py.File(log) as file:
        dataset = d3rlpy.dataset.MDPDataset(**{name: file[name][:] for name in file})
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    learner = d3rlpy.algos.IQLConfig(observation_scaler=scaler).create()
    learner.fit(dataset, steps, n_steps_per_epoch=steps, **quiet)
    buffer = d3rlpy.dataset.create_fifo_replay_buffer(10**7, episodes=dataset.episodes)
    learner.fit_online(gym.make(env_id), buffer, None, steps, steps, callback=play, **quiet)
    return time.perf_counter() - began
