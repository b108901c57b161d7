"""A policy as one ONNX file, with its scaling inside.

The graph is written node by node: it is small, and PyTorch's exporter would add a dependency,
seconds of tracing and this machine's paths to a file whose checksum should repeat.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from rlpipe.errors import RlpipeError
from rlpipe.policy.header import Header, checkpoint_file, read_header
from rlpipe.policy.policy import Policy, load_policy
from rlpipe.store.documents import checksum

FORMAT = 1
TOLERANCE = 1e-5
"""How far an exported action may be off: this much, or this share of twice its largest bound."""
_OPSET, _IR_VERSION = 17, 8  # Old enough for runtimes that are a few years behind.
_PROBES = 512


def to_onnx(checkpoint: Path) -> bytes:
    """The file's content, once onnxruntime has given the checkpoint's actions with it."""
    header, policy = read_header(checkpoint), load_policy(checkpoint)
    model = helper.make_model(
        _graph(policy, header),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="rlpipe",
    )
    metadata = _metadata(header) | {"checkpoint_sha256": checksum(checkpoint_file(checkpoint))}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.checker.check_model(model, full_check=True)
    content: bytes = model.SerializeToString()
    verify(content, policy, header)
    return content


def verify(content: bytes, policy: Policy, header: Header) -> None:
    scaling, action = header.scaling, header.spaces.action
    shape = (_PROBES, header.spaces.observation.size)
    probes = np.random.default_rng(0).normal(
        scaling.observation_mean, scaling.observation_std, shape
    )
    observations = probes.astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    (exported,) = session.run(None, {"observation": observations})
    errors = np.abs(exported - policy(observations)).reshape(_PROBES, -1)
    largest = np.abs([action.low, action.high]).max(0)
    if not (errors <= TOLERANCE * np.maximum(2 * largest, 1)).all():
        raise RlpipeError(
            f"The ONNX export differs from the checkpoint by up to {errors.max():.3g}, so it was "
            "not written. Serve the checkpoint with `rlpipe.load_policy` instead."
        )


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.value = "observation"

    def then(self, operator: str, *operands: NDArray[Any]) -> None:
        """Apply an operator to the running value and these constants."""
        output = f"{operator.lower()}{len(self.nodes)}"
        names = [f"{output}.{position}" for position in range(len(operands))]
        self.constants += map(numpy_helper.from_array, operands, names)
        self.nodes.append(helper.make_node(operator, [self.value, *names], [output]))
        self.value = output


def _graph(policy: Policy, header: Header) -> onnx.GraphProto:
    action, scaler, body = header.spaces.action, policy.module.scaler, policy.module.actor.body
    graph = _Builder()
    graph.then("Sub", scaler.mean.numpy())
    graph.then("Div", scaler.std.numpy())
    for index in range(len(header.network.hidden)):
        weight, bias = body.layer(index)
        graph.then("Gemm", weight[0].numpy(), bias[0].numpy())
        graph.then("Relu")
    weight, bias = body.layer(-1)
    graph.then("Gemm", weight[0, :, : action.size].numpy(), bias[0, :, : action.size].numpy())
    graph.then("Tanh")
    graph.then("Mul", scaler.half_range.numpy())
    graph.then("Add", scaler.centre.numpy())
    graph.then("Max", scaler.low.numpy())
    graph.then("Min", scaler.high.numpy())
    shape = (action.size,) if action.shape is None else action.shape
    graph.then("Reshape", np.array([0, *shape], np.int64))
    graph.nodes[-1].output[0] = "action"
    size = header.spaces.observation.size
    return helper.make_graph(
        graph.nodes,
        "policy",
        [helper.make_tensor_value_info("observation", TensorProto.FLOAT, ["batch", size])],
        [helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", *shape])],
        graph.constants,
    )


def _metadata(header: Header) -> dict[str, Any]:
    observation, action = header.spaces.observation, header.spaces.action
    unnamed = [
        part.label if part.shape == () else f"{part.label}[{index}]"
        for part in observation.parts
        for index in range(part.size)
    ]
    return {
        "format": FORMAT,
        "observation_names": observation.names or unnamed,
        "observation_parts": [part.model_dump() for part in observation.parts],
        "action_kind": action.kind,
        "action_names": action.names,
        "action_low": action.low,
        "action_high": action.high,
    }
