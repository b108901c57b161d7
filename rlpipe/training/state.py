"""A trainer's nested state as safetensors bytes, with no pickle."""

import json
from typing import Any

from safetensors.torch import load, save
from torch import Tensor, frombuffer, uint8

from rlpipe.store.documents import refuse_newer

FORMAT = 1
_TREE = "tree"


def pack(state: Any) -> bytes:
    """`state` is made of dicts, lists, tuples, tensors and what JSON holds."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value.detach().cpu().contiguous().clone()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    tree = json.dumps({"format": FORMAT, "state": encode(state)})
    return save({**tensors, _TREE: frombuffer(bytearray(tree.encode()), dtype=uint8)})


def unpack(content: bytes) -> Any:
    """The state, on the CPU, with lists for tuples."""
    tensors = load(content)
    tree = json.loads(tensors[_TREE].numpy().tobytes())
    refuse_newer(tree["format"], FORMAT, "This stage's checkpoint")

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            if "tensor" in value:
                return tensors[value["tensor"]]
            return {key: decode(item) for key, item in value["dict"]}
        return [decode(item) for item in value] if isinstance(value, list) else value

    return decode(tree["state"])
