"""Control: one policy, a Gymnasium environment, and a table of transitions."""

import glob
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from rlpipe.config.control import ControlPipeline, EpisodicPipeline
from rlpipe.config.hooks import ValidationRewardSettings
from rlpipe.config.stage import FinetuneStage, OfflineSettings, OnlineSettings, Section
from rlpipe.data.dataset import Dataset
from rlpipe.data.drift import Drift, measure_drift
from rlpipe.data.image_store import ImageStore
from rlpipe.data.recording import Chooser, choose_alone, record
from rlpipe.data.rolling import new_transitions
from rlpipe.data.service_log import EXPERIMENT_FILES
from rlpipe.data.writers import WRITERS, Writers
from rlpipe.envs.make import describe_env, env_identity
from rlpipe.errors import InputError
from rlpipe.ingest.findings import LogSummary
from rlpipe.ingest.limits import Limits, limited, on_parts
from rlpipe.ingest.sources import Logs, Source, find_sources
from rlpipe.kinds.base import Kind
from rlpipe.kinds.contract import check_simulator, most_steps
from rlpipe.plant.roles import find_roles
from rlpipe.plugins import source_digest
from rlpipe.policy.header import Header, read_header
from rlpipe.progress import Progress
from rlpipe.serving.step_log import log_folder
from rlpipe.store.checkpoints import Saved
from rlpipe.store.disk import write_whole
from rlpipe.training.compute.machine import check_memory
from rlpipe.training.experience import frames
from rlpipe.training.handoff import Inputs, check_actions
from rlpipe.training.history import history_identity, limits_for
from rlpipe.validation.gate.baseline import Baseline
from rlpipe.validation.limits import limits_of
from rlpipe.validation.own_controller import OwnPolicy
from rlpipe.validation.rollouts import Rollouts
from rlpipe.validation.rounds import Evaluator

if TYPE_CHECKING:
    from rlpipe.policy.agent import Agent
    from rlpipe.training.trainer import Trainer

_ROLES = {"exogenous", "setpoints"}
# From D4RL (Fu et al., 2020), d4rl/infos.py. They were measured on Gym's older versions.
_D4RL = {
    "Ant": (-325.6, 3879.7),
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
}


def check_images_apply(settings: EpisodicPipeline) -> None:
    baseline = Baseline.of(settings)
    causes = {
        "`simulator` cannot predict them. Remove it": settings.learns_simulator,
        "`validation.estimator: dynamics` cannot predict them. Use `fqe`": (
            settings.env is None and settings.validation.estimator == "dynamics"
        ),
        "`history: auto` cannot tell how many are needed. Give a number": (
            getattr(settings, "history", 1) == "auto"
        ),
        "a function as `gate.baseline` would be given them shrunk. Use `log` or a checkpoint": (
            baseline is not None and baseline.kind == "function"
        ),
    }
    if cause := next((text for text, applies in causes.items() if applies), None):
        raise InputError(f"The observations have images, and {cause}.")


class Control(Kind[EpisodicPipeline]):
    header: ClassVar[type[Header]] = Header
    writers: ClassVar[Writers] = WRITERS

    @classmethod
    def agent(cls) -> "type[Agent]":
        from rlpipe.policy.agent import Agent

        return Agent

    def env_identity(self) -> dict[str, Any] | None:
        return env_identity(self.settings.env) if self.settings.env else None

    def sources(self, store: Path) -> list[Source]:
        """What a probe or a trial logged is learned from, whether or not `data.path` names it."""
        data = self.settings.log
        if isinstance(self.settings, ControlPipeline) and (folder := log_folder(self.settings)):
            patterns = [f"{glob.escape(str(folder))}/{each}" for each in EXPERIMENT_FILES]
            logged = [pattern for pattern in patterns if glob.glob(pattern)]  # noqa: PTH207
            data = data.changed(path=[*data.locations, *logged])
        return find_sources(data, store)

    def read(self, logs: Logs, out: Path | None, progress: Progress) -> LogSummary:
        from rlpipe.ingest.convert import read, write_no_log

        data, env, size = self.settings.data, self.settings.env, self.settings.image_settings.size
        if data is None:
            assert env is not None
            assert out is not None
            return write_no_log(env, out, size, self._part_limits)
        clock = logs.clock if self.settings.chooses_clock else data.clock is True
        return read(logs, data, env, out, progress, size, self._part_limits, clock)

    @property
    def _part_limits(self) -> Limits:
        return on_parts(limits_of(self.settings))

    def reading_identity(self) -> dict[str, Any]:
        limits = {name: limit.as_json() for name, limit in self._part_limits.items()}
        return {"size": self.settings.image_settings.size, "limits": limits}

    def new_transitions(self, dataset: Path, earlier: Path | None) -> int:
        return new_transitions(Dataset(dataset), Dataset(earlier) if earlier else None)

    def drift(self, dataset: Path, earlier: Path) -> Drift | None:
        logs = Dataset(dataset), Dataset(earlier)
        return measure_drift(*logs) if all(len(log.table) for log in logs) else None

    def record(self, policy: Path | OwnPolicy | None, dataset: Path, **how: Any) -> None:
        """Without a policy, the actions are random. `how` is as for `recording.record`."""
        assert self.settings.env is not None
        acting: Any = None
        if isinstance(policy, OwnPolicy):
            acting = policy.controller(describe_env(self.settings.env).spaces)
        elif policy:
            acting = self._policy(policy)
        record(dataset, self.settings.env, acting, chooser=self._chooser(), **how)

    def _chooser(self) -> Chooser:
        return partial(choose_alone, limit=lambda action: limited(action, limits_of(self.settings)))

    def training_identity(self, section: Section, fresh: bool) -> dict[str, Any]:
        settings, factory, data = self.settings, self.settings.network.factory, self.settings.data
        uses_env = isinstance(section, FinetuneStage) or section.eval_interval
        envs = [hook.env for hook in section.hooks if isinstance(hook, ValidationRewardSettings)]
        uses_env = uses_env or None in envs
        networks = [source_digest(factory, "network.factory", settings)] if factory else []
        return {
            "gamma": settings.gamma,
            "network": settings.network.as_json() if fresh else None,
            "env": self.env_identity() if uses_env else None,
            "hook_envs": [env_identity(env) for env in envs if env],
            "code": self.hooks_code(section) + networks,
            **history_identity(settings, fresh),
            "goals": data and data.reward and data.columns.model_dump(include=_ROLES),
            "shift": settings.image_settings.shift,
            # Its judge has the log's last rows to itself.
            "judged": settings.learns_simulator and settings.env is None,
        }

    def trainer(self, section: Section, inputs: Inputs) -> "Trainer":
        assert isinstance(section, OfflineSettings | OnlineSettings)
        settings, log = self.settings, Dataset(inputs.dataset)
        later = settings.finetune if section.stage == "pretrain" and settings.finetunes else None
        for each in filter(None, [section, later]):
            check_actions(each, log.spaces)
            check_memory(each, None if inputs.start else settings.network, log.spaces)
        from rlpipe.training.build import build_trainer

        return build_trainer(settings, section, self.agent(), inputs)

    @classmethod
    def rescue_frames(cls, saved: Saved, copies: int, dataset: Path, out: Path) -> None:
        spaces = Dataset(dataset).spaces
        images = ImageStore.of(spaces.observation)
        rows = np.concatenate([frames.decode(chunk, images) for chunk in saved.frames])
        frames.write_frames(out / "frames", spaces, rows.reshape(saved.step, -1), copies, images)

    def evaluator(self, dataset: Path, source: str) -> Evaluator:
        return Rollouts(self.settings, Dataset(dataset).spaces, source, self._policy)

    def check(self, dataset: Path) -> None:
        log = Dataset(dataset)
        if log.spaces.observation.images:
            check_images_apply(self.settings)
        if log.spaces.observation.derived.ahead:
            find_roles(self.settings.data, log)
        limits_for(self.settings, log)
        if rehearsal := getattr(self.settings, "rehearse", None):
            check_actions(rehearsal, log.spaces)

    def try_env(self, dataset: Path) -> None:
        check_simulator(self.settings, Dataset(dataset))

    def trial_steps(self, episode_steps: int) -> int:
        return most_steps(self.settings, episode_steps)

    def misfit(self, policy: Path, label: str, dataset: Path) -> str | None:
        spaces = read_header(policy, self.header).spaces
        return spaces.mismatch(Dataset(dataset).spaces, label, "the log")

    def episode_limit(self) -> int | None:
        return describe_env(self.settings.env).max_episode_steps if self.settings.env else 0

    def task(self) -> str | None:
        """A Gymnasium id without its module and version."""
        env = self.settings.env
        return re.sub(r"^.*:|-v\d+$", "", env.id) if env and env.id else None

    def reference_returns(self, logged: Sequence[float] | None) -> tuple[float, float] | None:
        """For rollouts: the user's pair, else the log's, else D4RL's for an unchanged task."""
        env = self.settings.env
        if env is None:
            return None
        if self.settings.validation.reference is not None:
            return self.settings.validation.reference
        if logged and logged[0] < logged[1]:
            return logged[0], logged[1]
        if env.id is None or env.kwargs or env.max_episode_steps or env.frame_skip > 1:
            return None
        return _D4RL.get(env.id.rsplit("-v", 1)[0])

    @classmethod
    def load_policy(cls, checkpoint: Path, device: str, factory: Any) -> Any:
        from rlpipe.policy.policy import load_policy

        return load_policy(checkpoint, device, factory)

    def _policy(self, checkpoint: Path) -> Any:
        return self.load_policy(checkpoint, "cpu", self.settings.network_factory())

    def onnx(self, checkpoint: Path) -> bytes:
        from rlpipe.policy.export import to_onnx

        return to_onnx(checkpoint, self.settings.network_factory())

    def export(self, checkpoint: Path, out: Path) -> None:
        if out.is_dir():
            example = out / self.export_name
            raise InputError(f"{out} is a folder. Give --out a file, such as {example}.")
        write_whole(out, self.onnx(checkpoint))
