"""The Open Inference Protocol's REST routes: the champion's ONNX file, with no state."""

import math
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from rlpipe.control import Status
from rlpipe.errors import InputError
from rlpipe.policy.signature import image_inputs
from rlpipe.serving.requests import body_of, parsed, wrong
from rlpipe.serving.served import Served

MOST_ROWS = 4096
_TYPES = {"FP32": "<f4", "FP64": "<f8", "INT32": "<i4", "INT64": "<i8", "UINT8": "u1", "BOOL": "?"}
_OF_ONNX = {
    "tensor(float)": "FP32",
    "tensor(int64)": "INT64",
    "tensor(int32)": "INT32",
    "tensor(uint8)": "UINT8",
}
_JSON_LENGTH = "Inference-Header-Content-Length"
_STARTS_AS = {"position": math.nan, "state": 0.0}
"""The inputs that may be left out, as at a controller's first step."""
_BAD_REQUEST = 400


class _Parameters(BaseModel):
    binary_data_size: int | None = None


class _Input(BaseModel):
    name: str
    shape: list[Annotated[int, Field(gt=0)]]
    datatype: str
    data: list[Any] | None = None
    parameters: _Parameters = _Parameters()


class _Output(BaseModel):
    name: str


class _Inference(BaseModel):
    id: str | None = None
    inputs: Annotated[list[_Input], Field(min_length=1)]
    outputs: list[_Output] | None = None


def routes(name: str, champion: Callable[[], Served]) -> APIRouter:
    """`champion` raises while there is none."""
    router = APIRouter(prefix="/v2")

    def asked_for(request: Request) -> Served:
        if request.path_params["model"] != name:
            raise wrong("model", f"only {name!r} is served here.", 404)
        served = champion()
        if request.path_params.get("number", str(served.version)) != str(served.version):
            raise wrong("version", f"only the champion is served, which is {served}.", 404)
        return served

    @router.get("")
    async def server() -> dict[str, Any]:
        return {"name": "rlpipe", "version": version("rlpipe"), "extensions": []}

    @router.get("/models/{model}")
    @router.get("/models/{model}/versions/{number}")
    async def metadata(request: Request) -> dict[str, Any]:
        served = asked_for(request)
        return {
            "name": name,
            "versions": [str(served.version)],
            "platform": "onnx_onnxv1",
            "inputs": _described_inputs(served),
            "outputs": list(map(_described, served.model.session.get_outputs())),
        }

    @router.get("/models/{model}/ready")
    @router.get("/models/{model}/versions/{number}/ready")
    async def ready(request: Request) -> dict[str, Any]:
        asked_for(request)
        return {"name": name, "ready": True}

    @router.post("/models/{model}/infer")
    @router.post("/models/{model}/versions/{number}/infer")
    async def infer(request: Request) -> Response:
        served, body = asked_for(request), await body_of(request)
        if hand_back := served.guards.hand_backs.of(None):
            raise HTTPException(503, hand_back.reason)
        length = request.headers.get(_JSON_LENGTH, str(len(body)))
        if not (length.isdecimal() and len(length) < 10):
            raise wrong(_JSON_LENGTH, "should be a number of bytes.", _BAD_REQUEST)
        # In a thread, so that a large batch does not hold up the steps of units.
        return await run_in_threadpool(_infer, name, served, body, int(length))

    return router


def _described(tensor: Any) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
    return {"name": tensor.name, "datatype": _OF_ONNX[tensor.type], "shape": shape}


def _described_inputs(served: Served) -> list[dict[str, Any]]:
    """A policy with no history needs a position too, once the pipeline file limits its moves."""
    inputs = list(map(_described, served.model.session.get_inputs()))
    if served.action.remembers and not served.model.signature.history:
        inputs.append(
            {"name": "position", "datatype": "FP32", "shape": [-1, served.action.columns]}
        )
    return inputs


def _infer(name: str, served: Served, body: bytes, json_length: int) -> Response:
    request, session = parsed(_Inference, body[:json_length], _BAD_REQUEST), served.model.session
    known = {tensor.name: _OF_ONNX[tensor.type] for tensor in session.get_outputs()}
    chosen = list(dict.fromkeys([output.name for output in request.outputs or []] or known))
    for output in chosen:
        if output not in known:
            raise wrong(f"outputs.{output}", f"is none of {list(known)}.", _BAD_REQUEST)
    shapes = {tensor["name"]: tensor["shape"][1:] for tensor in _described_inputs(served)}
    inputs = _inputs(request.inputs, shapes, body[json_length:])
    for image, part in image_inputs(served.model.signature.images).items():
        try:
            inputs[image] = part.checked_bytes(inputs[image])
        except InputError as error:
            raise wrong(f"inputs.{image}", str(error), _BAD_REQUEST) from None
    seen = served.signature.observation_names
    for key, columns in (("observation", seen), ("position", served.tags.actions)):
        if key in inputs:
            inputs[key] = served.guards.screen.blanked(inputs[key], columns)
    # A controller with a history holds its action, but a plain policy has none to hold.
    if "state" not in shapes and not np.isfinite(inputs.get("observation", 0)).all():
        raise wrong("inputs.observation", "has a value that is lost or not finite.", _BAD_REQUEST)
    results = served.model.run({each.name: inputs[each.name] for each in session.get_inputs()})
    if served.action.parts != (signature := served.model.signature).action.parts:
        _limit(served, inputs, results)
    if "state" in inputs and (signature.moves or signature.known_low):
        guessed = np.isnan(inputs["position"]).any(1) & (inputs["state"][:, -1, -1] == 0)
        results["status"][guessed] = Status.HELD
    outputs = []
    for output in chosen:
        if not np.isfinite(values := results[output]).all():  # As an export of 0.1.0 can give.
            raise wrong("inputs.observation", f"gives no finite {output}.", _BAD_REQUEST)
        described = {"name": output, "datatype": known[output], "shape": values.shape}
        outputs.append(described | {"data": values.ravel().tolist()})
    answer = {"model_name": name, "model_version": str(served.version), "outputs": outputs}
    return JSONResponse(answer if request.id is None else answer | {"id": request.id})


def _limit(served: Served, inputs: dict[str, Any], results: dict[str, Any]) -> None:
    """The pipeline file's limits, where the ONNX file holds others. Only the caller has a state."""
    action, space, given = served.action, served.model.signature.space, results["action"]
    if action.min_hold > (served.model.signature.history or 0):
        raise wrong("model", "has too short a history for `min_hold`. Use /step.", _BAD_REQUEST)
    position, held = inputs.get("position"), None
    if (state := inputs.get("state")) is not None:
        entries = slice(-1 - space.size, -1)
        past = np.where(state[..., -1:] != 0, space.decode(state[..., entries]), np.nan)
        position = past[:, -1] = np.where(
            np.isfinite(told := inputs["position"]), told, past[:, -1]
        )
        held = action.stood(np.where(np.isnan(past), position[:, None], past))
    values = action.apply(given.reshape(len(given), -1).astype(np.float32), position, held)
    if position is not None and action.remembers and np.isnan(position).any():
        raise wrong("inputs.position", "is needed to keep the moves within `limits`.", _BAD_REQUEST)
    results["action"] = values.reshape(given.shape).astype(given.dtype)
    if state is not None:
        results["next_state"][:, -1, entries] = space.encode(values)


def _inputs(given: list[_Input], shapes: dict[str, list[int]], binary: bytes) -> dict[str, Any]:
    arrays, rows = {}, given[0].shape[:1]
    for tensor in given:
        size = tensor.parameters.binary_data_size or 0
        try:
            if tensor.name not in shapes:
                raise ValueError(f"is none of {list(shapes)}.")
            if not rows or tensor.shape != [*rows, *shapes[tensor.name]]:
                raise ValueError(f"should have the shape {['rows', *shapes[tensor.name]]}.")
            if rows[0] > MOST_ROWS:
                raise ValueError(f"has more rows than the limit of {MOST_ROWS:,}.")
            arrays[tensor.name] = _array(tensor, binary[:size])
        except ValueError as error:
            raise wrong(f"inputs.{tensor.name}", str(error), _BAD_REQUEST) from None
        binary = binary[size:]
    for name in shapes.keys() - arrays.keys():
        if name not in _STARTS_AS:
            raise wrong(f"inputs.{name}", "is missing.", _BAD_REQUEST)
        arrays[name] = np.full([*rows, *shapes[name]], _STARTS_AS[name], np.float32)
    return arrays


def _array(tensor: _Input, binary: bytes) -> NDArray[np.float32]:
    if tensor.datatype not in _TYPES:
        raise ValueError(f"its datatype should be one of {list(_TYPES)}.")
    if tensor.data is None:
        values = np.frombuffer(binary, _TYPES[tensor.datatype])
    else:
        values = np.asarray(tensor.data)
    if values.dtype.kind not in "biuf" or values.size != math.prod(tensor.shape):
        raise ValueError(f"its data should be {math.prod(tensor.shape):,} numbers.")
    with np.errstate(over="ignore"):
        return values.astype(np.float32).reshape(tensor.shape)
