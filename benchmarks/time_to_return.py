"""What a user waits for: CPU-seconds from a HalfCheetah log to a policy with a return of 6,000.

    python benchmarks/time_to_return.py rlpipe LOGS/halfcheetah.hdf5
    SBX/bin/python benchmarks/time_to_return.py sbx LOGS/halfcheetah.hdf5 --most 600
    D3RLPY/bin/python benchmarks/time_to_return.py d3rlpy LOGS/halfcheetah.hdf5 --most 600

Each library gets one core and its own defaults, and the clock includes its imports. The policy is
scored on five episodes every 2,000 updates or frames, off the clock. d3rlpy makes 20,000 updates of
TD3+BC and goes on with TD3. SBX has no offline learner, so its SAC has the log in its buffer.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}

import gymnasium as gym
import h5py
import numpy as np

ENV, WANTED, INTERVAL, OFFLINE_STEPS, MOST_FRAMES = "HalfCheetah-v5", 6_000, 2_000, 20_000, 10**6


class Clock:
    def __init__(self, most: float) -> None:
        self._most, self._scoring = most, 0.0

    def check(self, where: str, act: Callable[[np.ndarray], np.ndarray]) -> None:
        """End the process once the policy is good enough, or the time is up."""
        began, envs = time.process_time(), [gym.make(ENV) for _ in range(5)]
        seen, total = np.array([env.reset(seed=n)[0] for n, env in enumerate(envs)]), 0.0
        for _ in range(1_000):
            steps = [env.step(action) for env, action in zip(envs, act(seen), strict=True)]
            seen, total = np.array([s[0] for s in steps]), total + np.mean([s[1] for s in steps])
        spent = began - self._scoring
        print(f"{spent:.0f} s, {where}: {total:,.0f}", flush=True)
        if total >= WANTED or spent > self._most:
            sys.exit()
        self._scoring += time.process_time() - began


def with_rlpipe(log: Path, seed: int, clock: Clock) -> None:
    """The stages' own curves stay off, as the peers have none."""
    import rlpipe
    from rlpipe.allocator import claim_process
    from rlpipe.config.control import ControlPipeline
    from rlpipe.pipeline import run_of
    from rlpipe.stages.ingest import ingest
    from rlpipe.training.handoff import Inputs

    claim_process()
    with tempfile.TemporaryDirectory() as folder:
        document = {"name": "timed", "seed": seed, "env": ENV, "data": {"path": str(log.resolve())}}
        document |= {stage: {"eval_interval": 0} for stage in ("pretrain", "finetune")}
        run = run_of(ControlPipeline.model_validate(document, context={"folder": folder}))
        dataset, start, file = ingest(run).artifact.path, None, Path(folder, "policy")
        for section in (run.settings.pretrain, run.settings.finetune):
            trainer = run.kind.trainer(section, Inputs(dataset, start))

            def check(trainer: Any = trainer, stage: str = section.stage) -> None:
                if trainer.collected_frames % INTERVAL == 0:
                    trainer.save_policy(file)
                    clock.check(f"{stage} {trainer.collected_frames:,}", rlpipe.load_policy(file))

            trainer.register_op("post_tick", check)
            trainer.train()
            trainer.save_policy(start := Path(folder, section.stage))


def with_sbx(log: Path, seed: int, clock: Clock) -> None:
    from peers import sbx_sac

    with h5py.File(log) as file:
        names = ("observations", "next_observations", "actions", "rewards")
        model = sbx_sac(gym.make(ENV), {name: file[name][:] for name in names}, seed=seed)
    for frames in range(INTERVAL, MOST_FRAMES, INTERVAL):
        model.learn(INTERVAL, reset_num_timesteps=False)
        clock.check(f"frame {frames:,}", lambda seen: model.predict(seen, deterministic=True)[0])


def with_d3rlpy(log: Path, seed: int, clock: Clock) -> None:
    import d3rlpy

    def check(learner: Any, _: int, step: int) -> None:
        if step % INTERVAL == 0:
            clock.check(f"{type(learner).__name__} {step:,}", learner.predict)

    d3rlpy.seed(seed)
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    with h5py.File(log) as file:
        names = ("observations", "actions", "rewards", "terminals", "timeouts")
        dataset = d3rlpy.dataset.MDPDataset(**{name: file[name][:] for name in names})
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    offline = d3rlpy.algos.TD3PlusBCConfig(observation_scaler=scaler).create()
    offline.fit(dataset, OFFLINE_STEPS, OFFLINE_STEPS, callback=check, **quiet)
    online = d3rlpy.algos.TD3Config(observation_scaler=scaler).create()
    online.build_with_dataset(dataset)
    online.copy_policy_from(offline)
    online.copy_q_function_from(offline)
    buffer = d3rlpy.dataset.create_fifo_replay_buffer(10**7, episodes=dataset.episodes)
    noise = d3rlpy.algos.NormalNoise(std=0.1)
    online.fit_online(gym.make(ENV), buffer, noise, MOST_FRAMES, callback=check, **quiet)


def main() -> None:
    libraries = {"rlpipe": with_rlpipe, "sbx": with_sbx, "d3rlpy": with_d3rlpy}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", choices=libraries)
    parser.add_argument("log", type=Path)
    parser.add_argument("--seed", type=int, default=34)
    parser.add_argument(
        "--most", type=float, default=3_600, help="seconds, after which it gives up"
    )
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    libraries[args.library](args.log, args.seed, Clock(args.most))


if __name__ == "__main__":
    main()
