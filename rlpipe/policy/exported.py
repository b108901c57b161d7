"""An exported ONNX file, as a controller's model. It needs only onnxruntime."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from rlpipe.errors import InputError
from rlpipe.policy.seal import check_seal
from rlpipe.policy.signature import FORMAT, Signature


def session_of(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class ExportedPolicy:
    def __init__(self, content: bytes, label: object = "The ONNX file") -> None:
        try:
            self.session = session_of(content)
            texts = self.session.get_modelmeta().custom_metadata_map
            self.metadata: dict[str, Any] = {key: json.loads(text) for key, text in texts.items()}
            newer = self.metadata["format"] > FORMAT
            if not newer:
                self.signature = Signature.model_validate(self.metadata)
        except Exception as error:  # onnxruntime's errors share no other base
            raise InputError(
                f"{label} is damaged, or is not rlpipe's export of a control policy: {error}"
            ) from None
        if newer:
            raise InputError(f"{label} has format {self.metadata['format']}. Upgrade rlpipe.")
        if "checksum" in self.metadata:  # release 0.1.0 wrote none
            check_seal(content, str(self.metadata["checksum"]), label)
        self._shapes = {each.name: each.shape for each in self.session.get_inputs()}
        self._outputs = [each.name for each in self.session.get_outputs()]

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """With no `action_mask`, every choice is allowed."""
        feed, shape = dict(inputs), self._shapes.get("action_mask")
        if shape:
            shape = (len(next(iter(inputs.values()))), shape[1])
            if feed.setdefault("action_mask", np.ones(shape, np.float32)).shape != shape:
                raise InputError(f"`action_mask` should be {shape[1]} flags.")
        elif "action_mask" in feed:
            inside = any(p.path == ("action_mask",) for p in self.signature.observation_parts)
            if not (feed.pop("action_mask").all() or inside):
                raise InputError("This export takes no `action_mask`, since training saw none.")
        return dict(zip(self._outputs, self.session.run(None, feed), strict=True))
