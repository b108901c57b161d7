"""The hooks that a stage's `hooks` list names."""

import time
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.trainers import TrainerHookBase

from rlpipe.config import hooks as listed
from rlpipe.config.env import EnvSettings
from rlpipe.config.stage import Section
from rlpipe.envs.make import describe_env
from rlpipe.errors import InputError
from rlpipe.plugins import import_named
from rlpipe.seeds import derive_seed
from rlpipe.training.experience.driver import Episode
from rlpipe.training.hooks.evaluation import EpisodeMeasure, Evaluation
from rlpipe.training.loss import Loss, Objective
from rlpipe.training.state import pack
from rlpipe.training.trainer import Hook, Trainer


def listed_hooks(section: Section, loss: Objective) -> dict[str, Hook]:
    return {f"{section.stage}.hooks.{n}": _hook(each, loss) for n, each in enumerate(section.hooks)}


def _hook(settings: listed.HookSettings, loss: Objective) -> Hook:
    match settings:
        case listed.SnapshotSettings():
            return Snapshots(settings)
        case listed.EarlyStoppingSettings():
            return EarlyStopping(settings)
        case listed.CustomHookSettings():
            return CustomHook(settings)
    assert isinstance(loss, Loss)
    if isinstance(settings, listed.LogSettings):
        return LogHook(settings, loss)
    seed = derive_seed(loss.job.pipeline.seed, "hook", settings.label)
    exploring, env = settings.exploration == "random", _env_of(settings, loss)
    player = EpisodeMeasure(loss, settings.episodes, (seed,), settings.info, exploring, env)
    return Evaluation(player, settings.interval, settings.at_start, settings.label)


def _env_of(hook: listed.ValidationRewardSettings, loss: Loss) -> EnvSettings | None:
    if hook.env is None:
        return None
    # In the class of the pipeline's, which may say how to adapt it.
    env = (loss.job.pipeline.env or hook.env).changed(**dict(hook.env))
    ours, its = loss.agent.header.spaces, describe_env(env).spaces
    if why := ours.mismatch(its, "the policy", env.label):
        raise InputError(f"The `env` of the hook {hook.label} does not fit: {why}.")
    return env


class LogHook(Hook):
    saved = ("episodes",)

    def __init__(self, settings: listed.LogSettings, loss: Loss) -> None:
        self.episodes = 0
        self._settings, self._scaler, self._online = settings, loss.agent.scaler, loss.job.online
        self._began = self._ended = self._updating = 0.0
        self._frames = 0

    def episode_end(self, episode: Episode) -> None:
        self.episodes += 1

    def pre_steps_log(self, frames: TensorDictBase) -> None:
        if "action" in frames:
            action = frames["action"].to(self._scaler.mean.device)
            self._add(frames["next", "reward"], self._scaler.as_position(action))

    def process_optim_batch(self, batch: TensorDictBase) -> None:
        if self._online:
            return
        scaler, action = self._scaler, batch["action"]
        rewards = batch["reward"] / scaler.reward_scale
        if scaler.moves:
            self._add(rewards, action * scaler.move_scale, "move")
        else:
            self._add(rewards, scaler.centre + action * scaler.half_range)

    def _add(self, rewards: Tensor, actions: Tensor, name: str = "action") -> None:
        metrics = self.trainer.metrics
        if self._settings.rewards:
            metrics.add("reward_mean", float(rewards.sum()), len(rewards))
        if self._settings.actions:
            for index, total in enumerate(actions.sum(0).tolist()):
                metrics.add(f"{name}_{index}", total, len(actions))

    def setup(self) -> None:
        self._ended, self._updating = time.perf_counter(), 0.0
        self._frames = self.trainer.collected_frames

    def pre_optim_steps(self) -> None:
        self._began = time.perf_counter()

    def post_epoch(self) -> None:
        self._updating += time.perf_counter() - self._began

    def post_updates(self) -> None:
        trainer, metrics = self.trainer, self.trainer.metrics
        if self._settings.timings:
            steps = trainer.collected_frames - self._frames
            seconds = time.perf_counter() - self._ended
            metrics.add("seconds_updating", self._updating, steps)
            metrics.add("seconds_elsewhere", seconds - self._updating, steps)
            self.setup()
        if self._settings.counters:
            metrics.set("updates", trainer.optimization_stepper.updates)
            if self._online:
                metrics.set("frames", trainer.collected_frames)
                metrics.set("episodes", self.episodes)


class EarlyStopping(Hook):
    saved = ("seen", "best", "since_best")

    def __init__(self, settings: listed.EarlyStoppingSettings) -> None:
        self.seen = self.since_best = 0
        self.best: float | None = None
        self._settings = settings

    def post_steps(self) -> None:
        trainer, settings = self.trainer, self._settings
        points = trainer.metrics.points.get(settings.metric, [])
        for _, value in points[self.seen :]:
            score = value if settings.mode == "max" else -value
            self.since_best += 1
            if self.best is None or score > self.best + settings.min_delta:
                self.best, self.since_best = score, 0
        self.seen = len(points)
        if trainer.finished and not points:
            trainer.warnings.append(
                f"Early stopping never saw `{settings.metric}`. The metrics are "
                f"{', '.join(sorted(trainer.metrics.points))}."
            )
        elif self.since_best >= settings.patience and not trainer.finished:
            trainer.stop_early(
                f"Stopped early at step {trainer.collected_frames:,}: the last {self.since_best} "
                f"points of {settings.metric} brought no improvement."
            )


class Snapshots(Hook):
    saved = ("kept",)

    def __init__(self, settings: listed.SnapshotSettings) -> None:
        self.kept: list[tuple[int, dict[str, Tensor]]] = []
        self._settings = settings

    def post_steps(self) -> None:
        trainer = self.trainer
        if self.point_is_due(self.kept[-1][0] if self.kept else 0, self._settings.interval):
            trainer.optimization_stepper.check()
            weights = {name: w.cpu().clone() for name, w in trainer.loss_module.weights().items()}
            self.kept = [*self.kept, (trainer.collected_frames, weights)][-self._settings.keep :]

    setup = post_steps

    def publish(self, out: Path) -> None:
        (out / "snapshots").mkdir(exist_ok=True)
        for step, weights in self.kept:
            self.trainer.loss_module.save(out / f"snapshots/{step}.safetensors", weights, step)


def hook_class(settings: listed.CustomHookSettings, place: str) -> Any:
    """Nothing is called until it is known to be a hook."""
    found = import_named(settings.name, place, settings)
    if not (isinstance(found, type) and issubclass(found, TrainerHookBase)):
        raise InputError(
            f"{place}: {settings.name} is not a subclass of torchrl.trainers.TrainerHookBase."
        )
    methods = ("register", "state_dict", "load_state_dict")
    if lacking := [m for m in methods if getattr(found, m) is getattr(TrainerHookBase, m)]:
        raise InputError(f"{place}: {settings.name} must define {', '.join(lacking)}.")
    return found


class CustomHook(Hook):
    """Makes the user's hook, and lets it register itself."""

    def __init__(self, settings: listed.CustomHookSettings) -> None:
        self._settings = settings

    def register(self, trainer: Trainer, name: str) -> None:
        settings, kind = self._settings, hook_class(self._settings, name)
        trainer.optimization_stepper.expect_changes()
        try:
            hook = kind(**settings.kwargs)
            hook.register(trainer, name)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"{name}: {settings.name}: {cause}") from error
        if not any(module is hook for module in trainer._modules.values()):
            trainer.register_module(name, hook)  # so that its state resumes
        try:
            pack(hook.state_dict())
        except TypeError as error:
            raise InputError(
                f"{name}: the state of {settings.name} cannot be saved: {error}. Keep it to "
                "tensors, numbers, text, lists and dicts."
            ) from None
