"""The policies that are compared, as controllers: a checkpoint's, or one that the user already has.

That is a `module:function` or an ONNX file.
"""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.config.control import EpisodicPipeline
from rlpipe.config.pipeline import PipelineSettings
from rlpipe.control import Array, Controller, Decision, Readings, Status
from rlpipe.errors import InputError
from rlpipe.ingest.limits import limited
from rlpipe.plugins import import_named, source_digest
from rlpipe.policy.network_controller import Graph, NetworkController
from rlpipe.spaces.specs import Floats, Spaces, reading_names
from rlpipe.store.remote import mirror
from rlpipe.validation.limits import limits_of


def controller_of(
    policy: "Path | OwnController",
    settings: EpisodicPipeline,
    spaces: Spaces,
    load: Callable[[Path], Graph] | None = None,
) -> Controller:
    """As it would be served, under the pipeline's present limits."""
    limits, period = limits_of(settings), spaces.action.period
    if isinstance(policy, OwnController):
        action = limited(spaces.action, limits)
        return replace(policy, spaces=spaces.model_copy(update={"action": action}))
    if policy.suffix == ".onnx":
        from rlpipe.policy.exported import ExportedPolicy

        graph: Graph = ExportedPolicy(policy.read_bytes(), policy)
    else:
        from rlpipe.policy.policy import load_policy

        graph = (load or partial(load_policy, factory=settings.network_factory()))(policy)
    return NetworkController(graph, limited(graph.signature.action, limits, period))


class _Tagged(np.ndarray[Any, Any]):
    """An observation that can also be indexed by the name of a reading or an actuator."""

    tags: Mapping[str, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.tags:
            raise KeyError(f"{key} is not among {list(self.tags)}")
        return self.tags[key] if isinstance(key, str) else np.asarray(self)[key]


@dataclass
class _Running:
    act: Callable[[Any], Any]
    position: Floats
    """In the actuator's own values."""
    held: Floats


@dataclass(frozen=True)
class OwnController:
    """The user's function from one observation to an action, or its maker.

    Each row gets a controller of its own. Until it is told, the actuator stands mid-range.
    """

    name: str
    code: Any = field(compare=False)
    """Its name tells it from another, since the user's object may have no hash."""
    spaces: Spaces
    key: str = field(default="gate.baseline", compare=False)
    """The setting or option that names it."""
    memory: int = 0

    def try_on(self, observation: Floats) -> None:
        """Raise now what its first step would raise."""
        self.step(self.start(np.zeros((1, 0, 0))), Readings(observation[None]))

    def start(self, history: Array) -> Array:
        action = self.spaces.action
        position = action.apply(np.add(action.low, action.high, dtype=np.float32) / 2)
        free = np.full_like(position, np.inf)
        return np.array([_Running(self._guarded(self._fresh), position, free) for _ in history])

    def step(self, state: Array, readings: Readings) -> Decision:
        action = self.spaces.action
        position = np.stack([each.position for each in state])
        if readings.position is not None:
            told = np.asarray(readings.position) + action.start
            position = np.where(np.isnan(told), position, told)
        wanted = [
            self._values(self._guarded(each.act, self._structured(seen, stands)))
            for each, seen, stands in zip(
                state, np.asarray(readings.observation), position, strict=True
            )
        ]
        held = np.stack([each.held for each in state])
        applied = action.apply(np.stack(wanted), position, held)
        held = np.where(applied == position, held + 1, 1)
        running = map(_Running, [each.act for each in state], applied, held)
        return Decision(
            applied - action.start, np.array([*running]), np.full(len(state), Status.OK)
        )

    def _fresh(self) -> Any:
        if inspect.isclass(self.code) or not inspect.signature(self.code).parameters:
            return self.code()
        controller = copy.deepcopy(self.code)  # An object's state must not outlast its episode.
        if hasattr(controller, "reset"):
            controller.reset()
        return controller

    def _guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except Exception as error:
            raise InputError(
                f"{self.key}: {self.name} raised {type(error).__name__}: {error}. It is called "
                "with one observation, and returns the action."
            ) from error

    def _structured(self, flat: Floats, position: Any) -> Any:
        """The observation as the environment gives it."""
        spec, values = self.spaces.observation, np.array(flat, np.float32)
        if not spec.nested:  # It was written for the log's columns, and has the others by name.
            own = spec.logged.parts[0]
            readings = values[: own.size].reshape(own.shape).view(_Tagged)
            actuators = dict(zip(self.spaces.action.labels, position, strict=True))
            readings.tags = actuators | dict(zip(reading_names(spec), values, strict=True))
            return readings
        return spec.unflatten(values)

    def _values(self, answer: Any) -> Floats:
        action = self.spaces.action
        with contextlib.suppress(ValueError, InputError):
            named = isinstance(answer, dict) and answer.keys() >= set(action.labels)
            listed = np.array([answer[name] for name in action.labels]) if named else answer
            values = action.from_env(listed) + np.float32(action.start)
            if action.kind != "discrete" or values[0] in action.parts[0].values:
                return values
        raise InputError(
            f"{self.key}: {self.name} returned {answer!r:.80}, and the actions are {action}."
        )


def names_code(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name))


@dataclass(frozen=True)
class OwnPolicy:
    name: str
    key: str
    """The setting or option that names it."""
    settings: PipelineSettings = field(repr=False)

    @classmethod
    def named(cls, name: str | None, key: str, settings: PipelineSettings) -> "OwnPolicy | None":
        """`name` may be code, so it must come from the pipeline file or the command line."""
        if not (name and (names_code(name) or name.lower().endswith(".onnx"))):
            return None
        if settings.kind == "language" or (settings.kind == "team" and key != "gate.baseline"):
            raise InputError(f"{key} must be a policy file for `kind: {settings.kind}`.")
        return cls(name, key, settings)

    @classmethod
    def to_start_from(cls, settings: PipelineSettings) -> "OwnPolicy | None":
        finetune = settings.finetune if settings.finetunes else None
        return cls.named(finetune.start if finetune else None, "finetune.from", settings)

    @property
    def identity(self) -> str:
        """A function counts by its module's source, and an ONNX file by its content."""
        if names_code(self.name):
            return f"{self.name} {source_digest(self.name, self.key, self.settings)}"
        return sha256(self._onnx()).hexdigest()

    def controller(self, spaces: Spaces) -> OwnController:
        if spaces.observation.images:
            raise InputError(f"{self.key} would be given shrunk images. Name a checkpoint.")
        if names_code(self.name):
            code = import_named(self.name, self.key, self.settings)
        else:
            from rlpipe.policy.onnx_function import onnx_function

            code = onnx_function(self._onnx(), f"{self.key}: {self.name}", spaces)
        return OwnController(self.name, code, spaces, key=self.key)

    def _onnx(self) -> bytes:
        """With any weights that its exporter put in a file beside it."""
        import onnx

        try:
            model = onnx.load(Path(mirror(self.settings.resolve(self.name))), "protobuf")
        except Exception as error:  # Neither onnx's nor protobuf's have a base of their own.
            raise InputError(f"{self.key}: cannot read {self.name} as ONNX: {error}") from None
        content: bytes = model.SerializeToString()
        return content
