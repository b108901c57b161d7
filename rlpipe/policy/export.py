"""A policy as one ONNX file, with its scaling inside.

The graph is written node by node: it is small, and PyTorch's exporter would add a dependency,
seconds of tracing and this machine's paths to a file whose checksum should repeat.
"""

import io
import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from rlpipe.errors import InputError, RlpipeError
from rlpipe.policy.bodies import Factory
from rlpipe.policy.discrete import FORBIDDEN
from rlpipe.policy.header import Header, checkpoint_file, read_header
from rlpipe.policy.layers import StackedMLP
from rlpipe.policy.policy import Policy, load_policy
from rlpipe.spaces import Floats
from rlpipe.store.documents import checksum

FORMAT = 1
TOLERANCE = 1e-5
"""How far an exported action may be off: this much, or this share of twice its largest bound."""
_OPSET, _IR_VERSION = 17, 8  # Old enough for runtimes that are a few years behind.
_PROBES = 512


def to_onnx(checkpoint: Path, factory: Factory | None = None) -> bytes:
    """The file's content, once onnxruntime has given the checkpoint's actions with it."""
    header, policy = read_header(checkpoint, Header), load_policy(checkpoint, factory=factory)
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


def session_of(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def verify(content: bytes, policy: Policy, header: Header) -> None:
    scaling, action = header.scaling, header.spaces.action
    shape = (_PROBES, header.spaces.observation.size)
    probes = np.random.default_rng(0).normal(
        scaling.observation_mean, scaling.observation_std, shape
    )
    observations = probes.astype(np.float32)
    inputs = {"observation": observations}
    if action.kind == "discrete":
        mask = (np.random.default_rng(1).random((_PROBES, action.size)) < 0.8).astype(np.float32)
        if entries := header.spaces.mask_entries:
            observations[:, entries] = mask
        elif header.masked:
            inputs["action_mask"] = mask
    (exported,) = session_of(content).run(None, inputs)
    if action.kind == "discrete":
        errors, allowed = _regrets(exported - action.start, policy, inputs), TOLERANCE
    else:
        errors = np.abs(exported - policy(observations)).reshape(_PROBES, -1)
        allowed = TOLERANCE * np.maximum(2 * np.abs([action.low, action.high]).max(0), 1)
    if not (errors <= allowed).all():
        raise RlpipeError(
            f"The ONNX export differs from the checkpoint by up to {errors.max():.3g}, so it was "
            "not written. Serve the checkpoint with `rlpipe.load_policy` instead."
        )


def _regrets(choices: NDArray[Any], policy: Policy, inputs: dict[str, Floats]) -> NDArray[Any]:
    """How far each choice scores below the best. Rounding may tip a tie either way."""
    acting: Any = policy.module.actor
    state = policy.module.scaler.observation(*map(torch.from_numpy, inputs.values()))
    scores = acting.scores(state).numpy()
    best = scores.max(1)
    return np.asarray((best - scores[np.arange(len(scores)), choices]) / np.maximum(abs(best), 1))


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.value = "observation"

    def then(self, operator: str, *operands: NDArray[Any] | str, **attributes: Any) -> None:
        """Apply an operator to the running value, and to these constants or earlier values."""
        output = f"{operator.lower()}{len(self.nodes)}"
        names = []
        for position, operand in enumerate(operands):
            names.append(operand if isinstance(operand, str) else f"{output}.{position}")
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(operand, names[-1]))
        self.nodes.append(helper.make_node(operator, [self.value, *names], [output], **attributes))
        self.value = output

    def columns(self, start: int, stop: int) -> None:
        self.then("Slice", *np.array([[start], [stop], [1]], np.int64))


def _graph(policy: Policy, header: Header) -> onnx.GraphProto:
    action, scaler, body = header.spaces.action, policy.module.scaler, policy.module.actor.body
    size = header.spaces.observation.size
    inputs = [helper.make_tensor_value_info("observation", TensorProto.FLOAT, ["batch", size])]
    graph = _Builder()
    graph.then("Sub", scaler.mean.numpy())
    graph.then("Div", scaler.std.numpy())
    if not isinstance(body, StackedMLP):
        _users_body(graph, body, size)
    elif header.greedy:
        _critics(graph, body, header.network.hidden)
    else:
        for index in range(len(header.network.hidden) + 1):
            if index:
                graph.then("Relu")
            graph.then("Gemm", *(tensor[0].numpy() for tensor in body.layer(index)))
    if action.kind == "discrete":
        inputs += _choose(graph, header)
        output = helper.make_tensor_value_info("action", TensorProto.INT64, ["batch"])
    else:
        graph.columns(0, action.size)
        graph.then("Tanh")
        graph.then("Mul", scaler.half_range.numpy())
        graph.then("Add", scaler.centre.numpy())
        graph.then("Max", scaler.low.numpy())
        graph.then("Min", scaler.high.numpy())
        shape = (action.size,) if action.shape is None else action.shape
        graph.then("Reshape", np.array([0, *shape], np.int64))
        output = helper.make_tensor_value_info("action", TensorProto.FLOAT, ["batch", *shape])
    graph.nodes[-1].output[0] = "action"
    return helper.make_graph(graph.nodes, "policy", inputs, [output], graph.constants)


def _critics(graph: _Builder, body: StackedMLP, hidden: tuple[int, ...]) -> None:
    """Their mean."""
    for index, width in enumerate([*hidden, None]):
        weight, bias = body.layer(index)
        graph.then("MatMul", weight.numpy())
        graph.then("Add", bias.numpy())
        if width and body.layer_norm:
            graph.then("LayerNormalization", np.ones(width, np.float32))
        if width:
            graph.then("Relu")
    graph.then("ReduceMean", axes=[0], keepdims=0)


def traced(
    module: torch.nn.Module, example: dict[str, torch.Tensor], output: str
) -> onnx.ModelProto:
    """By PyTorch's exporter, for inputs of these names with any number of rows."""
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                tuple(example.values()),
                file,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=_OPSET,
                input_names=list(example),
                output_names=[output],
                dynamic_axes={name: {0: "batch"} for name in example},
            )
    except Exception as error:
        raise InputError(f"The networks of network.factory cannot be exported: {error}") from error
    return onnx.load_from_string(file.getvalue())


def _users_body(graph: _Builder, body: torch.nn.Module, size: int) -> None:
    """The mean of the user's modules, which only PyTorch's exporter can write."""
    members = traced(body, {graph.value: torch.zeros(2, size)}, "members").graph
    graph.nodes += members.node
    graph.constants += members.initializer
    graph.value = "members"
    graph.then("ReduceMean", axes=[0], keepdims=0)


def _choose(graph: _Builder, header: Header) -> list[onnx.ValueInfoProto]:
    """The best allowed choice. Returns the further input, if masks come beside observations."""
    action, entries, scores, inputs = (
        header.spaces.action,
        header.spaces.mask_entries,
        graph.value,
        [],
    )
    if entries:
        graph.value = "observation"
        graph.columns(entries.start, entries.stop)
    elif header.masked:
        graph.value = "action_mask"
        inputs = [
            helper.make_tensor_value_info(graph.value, TensorProto.FLOAT, ["batch", action.size])
        ]
    if graph.value != scores:
        graph.then("Greater", np.zeros((), np.float32))
        graph.then("Where", scores, np.array(FORBIDDEN, np.float32))
    graph.then("ArgMax", axis=1, keepdims=0)
    graph.then("Add", np.array(action.start, np.int64))
    return inputs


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
