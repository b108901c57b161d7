"""Any ONNX file as a function from one observation to an action, as a user would write it."""

import copy
import math
from typing import Any, Self

import numpy as np

from rlpipe.control import Readings
from rlpipe.errors import InputError
from rlpipe.policy.exported import ExportedPolicy, session_of
from rlpipe.policy.network_controller import NetworkController
from rlpipe.spaces.nesting import taken_from
from rlpipe.spaces.specs import Spaces, reading_names

_DTYPES = {"float": "float32", "double": "float64"}


def onnx_function(content: bytes, label: str, spaces: Spaces) -> Any:
    try:
        session = session_of(content)
    except Exception as error:  # onnxruntime's errors share no other base
        raise InputError(f"{label} cannot be run by onnxruntime: {error}") from None
    if "observation_names" in session.get_modelmeta().custom_metadata_map:
        return _OurExport(ExportedPolicy(content, label), label, spaces)
    return _AnyFile(session, label, spaces)


class _AnyFile:
    """Its one input is the observation, or each is a part of it. Its first output is the action."""

    def __init__(self, session: Any, label: str, spaces: Spaces) -> None:
        self._session, self._spaces, self._inputs = session, spaces, session.get_inputs()
        seen = spaces.observation.logged
        self._parts = {".".join(map(str, part.path)): part for part in seen.parts}
        wanted = {name: part.size for name, part in self._parts.items()}
        if len(self._inputs) == 1:
            wanted, self._parts = {self._inputs[0].name: seen.size}, {}
        if wanted != {each.name: math.prod(_one_row(each.shape)) for each in self._inputs}:
            takes = ", ".join(f"{each.name} {each.shape}" for each in self._inputs)
            raise InputError(
                f"{label} takes {takes}, and the observation is {seen}. Where they differ, as for "
                "a recurrent network, run the file in a function, and name that in its place."
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __call__(self, observation: Any) -> Any:
        feed = {}
        for each in self._inputs:
            part, kind = self._parts.get(each.name), each.type.removeprefix("tensor(")[:-1]
            flatten = self._spaces.observation.logged.flatten
            values = taken_from(observation, part.path) if part else flatten(observation)
            feed[each.name] = np.array(values, _DTYPES.get(kind, kind)).reshape(
                _one_row(each.shape)
            )
        output, action = self._session.run(None, feed)[0].ravel(), self._spaces.action
        if action.kind == "discrete" and len(output) == action.size > 1:  # A score for each choice.
            return output.argmax() + action.start
        return output


def _one_row(shape: list[Any]) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in shape]


class _OurExport:
    """With its history and fallbacks. Readings go by name where the export's are all there."""

    def __init__(self, policy: ExportedPolicy, label: str, spaces: Spaces) -> None:
        self._controller, self._spaces = NetworkController(policy), spaces
        ours, theirs = reading_names(spaces.observation), policy.signature.observation_names
        by_name = set(theirs) <= set(ours)
        if not by_name and len(theirs) != (size := spaces.observation.logged.size):
            raise InputError(f"{label} reads {list(theirs)}, and the readings are {list(ours)}.")
        self._columns = [ours.index(name) for name in theirs] if by_name else [*range(size)]
        self._state = self._controller.start(np.zeros((1, 0, 0)))

    def __deepcopy__(self, memo: object) -> Self:
        return copy.copy(self)  # A step replaces the state, and changes nothing else.

    def __call__(self, observation: Any) -> Any:
        action, tags = self._spaces.action, getattr(observation, "tags", {})
        spec = self._spaces.observation
        derived = np.array([tags[name] for name in spec.derived.names], np.float32)
        seen = np.append(spec.logged.flatten(observation), derived)[None, self._columns]
        position = np.array([[tags.get(name, math.nan) for name in action.labels]]) - action.start
        decision = self._controller.step(self._state, Readings(np.asarray(seen), position))
        self._state = decision.state
        return decision.action[0] + action.start
