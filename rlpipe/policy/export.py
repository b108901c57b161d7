"""A policy as one ONNX file, with its scaling, history and limits inside."""

import contextlib
import io
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from rlpipe.errors import InputError, RlpipeError
from rlpipe.policy.bodies import Factory, UsersBody
from rlpipe.policy.exported import session_of
from rlpipe.policy.graphs import WithImages
from rlpipe.policy.header import Header, checkpoint_file, read_header
from rlpipe.policy.policy import load_policy
from rlpipe.policy.seal import BLANK, seal
from rlpipe.policy.signature import image_inputs
from rlpipe.spaces.action import Part
from rlpipe.store.documents import checksum

TOLERANCE = 1e-5
"""How far an exported action may be off: this much, or this share of twice its largest bound."""
_TIES = 0.01
"""The share of probes in which rounding may tip a choice or a step the other way."""
_OPSET = 17  # Old enough for runtimes that are a few years behind.
_PROBES, _PROBES_WITH_IMAGES = 512, 8


def to_onnx(checkpoint: Path, factory: Factory | None = None) -> bytes:
    """The file's content, once onnxruntime has given the checkpoint's actions with it."""
    header, policy = read_header(checkpoint, Header), load_policy(checkpoint, factory=factory)
    inputs, signature = _probes(header), policy.signature
    graph = WithImages(policy.module, list(inputs)) if "image" in inputs else policy.module
    metadata = signature.model_dump(mode="json")
    content = traced(graph, inputs, signature.outputs, metadata, checkpoint_file(checkpoint))
    verify(content, inputs, policy.run(inputs)["action"], header.action.parts)
    return content


def traced(
    module: torch.nn.Module,
    inputs: dict[str, NDArray[Any]],
    outputs: Sequence[str],
    metadata: dict[str, Any],
    checkpoint: Path,
) -> bytes:
    """An ONNX file for inputs of these names with any number of rows, with its own checksum."""
    example = {name: torch.from_numpy(rows[:2]) for name, rows in inputs.items()}
    try:
        model = _trace(module, example, outputs)
    except Exception as error:
        if any(_fails_alone(part) for part in module.modules() if isinstance(part, UsersBody)):
            raise InputError(f"network.factory's module cannot be exported: {error}") from error
        raise RlpipeError(f"The export to ONNX failed: {type(error).__name__}: {error}") from error
    # The exporter leaves some sizes open, which servers that read the file's shapes then refuse.
    results = module(*example.values())
    for output, result in zip(model.graph.output, results, strict=True):
        kind, shape = output.type.tensor_type.elem_type, ["batch", *result.shape[1:]]
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shape))
    metadata = metadata | {"checkpoint_sha256": checksum(checkpoint), "checksum": BLANK}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    seal(content := bytearray(model.SerializeToString()))
    return bytes(content)


def _trace(
    module: torch.nn.Module, example: dict[str, torch.Tensor], outputs: Sequence[str]
) -> Any:
    # The exporter that torch has deprecated. Its successor takes 30 times as long: docs/onnx.md.
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),  # the exporter would leave every part in the whole's mode
            tuple(example.values()),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=_OPSET,
            input_names=list(example),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in [*example, *outputs]},
        )
    return onnx.load_from_string(file.getvalue())


def _fails_alone(body: UsersBody) -> bool:
    """Whether the user's module fails where a plain layer does not."""
    exported = []
    for module in (torch.nn.Tanh(), body.members[0]):
        with contextlib.suppress(Exception):
            exported.append(_trace(module, {"rows": torch.zeros(2, body.inputs)}, ["output"]))
    return len(exported) == 1


def _probes(header: Header) -> dict[str, NDArray[Any]]:
    """Inputs around the log's mean, in the order of the graph's arguments."""
    random, scaling, action = np.random.default_rng(0), header.scaling, header.spaces.action
    spec, history = header.spaces.observation, header.history
    size, count = spec.size, _PROBES_WITH_IMAGES if spec.images else _PROBES
    observations = random.normal(scaling.observation_mean, scaling.observation_std, (count, size))
    inputs: dict[str, NDArray[Any]] = {"observation": observations}
    if history:
        position = header.action.apply(
            random.uniform(action.low, action.high, (count, action.columns))
        )
        stood = action.encode(position)
        shape = (count, history.steps, history.levels)
        changes = random.normal(0, history.spread[-history.levels :], shape)
        steps = np.hstack([observations, stood])[:, None] + changes.cumsum(1)[:, ::-1]
        known = (random.random((count, 1)) < 0.9).repeat(history.steps, 1)
        pixels = random.integers(256, size=(count, history.steps, spec.pixels))
        state = np.dstack([steps[..., :size], pixels, steps[..., size:], known])
        if action.choices or header.action.min_hold:  # Some rows have stood still, and some not.
            stands = np.arange(history.steps)[:, None] >= random.integers(
                -history.steps, history.steps, (count, 1, 1)
            )
            state[..., -1 - action.size : -1] = np.where(stands, stood[:, None], stood[::-1, None])
        inputs |= {"position": position, "state": state}
    if action.kind == "discrete":
        mask = (random.random((count, action.size)) < 0.8).astype(np.float64)
        if entries := header.spaces.mask_entries:
            observations[:, entries] = mask
        elif header.masked:
            inputs["action_mask"] = mask
    return {name: rows.astype(np.float32) for name, rows in inputs.items() if rows.size} | {
        name: random.integers(256, size=(count, *image.shape), dtype=np.uint8)
        for name, image in image_inputs(spec.images).items()
    }


def verify(
    content: bytes, inputs: dict[str, NDArray[Any]], expected: NDArray[Any], parts: Sequence[Part]
) -> None:
    """Whether onnxruntime gives the `expected` actions, which have a column for each part."""
    (exported,) = session_of(content).run(["action"], inputs)
    errors = np.abs(exported - expected).reshape(len(exported), -1)
    allowed = [TOLERANCE * max(2 * abs(part.low), 2 * abs(part.high), 1) for part in parts]
    rounds = np.array([bool(part.values or part.step) for part in parts])
    if ((~(errors <= allowed)).mean(0) > _TIES * rounds).any():
        raise RlpipeError(
            f"The ONNX export differs from the checkpoint by up to {errors.max():.3g}, so it was "
            "not written. Serve the checkpoint with `rlpipe.load_controller` instead."
        )
