"""A language model with its tokenizer: from Hugging Face, in one checkpoint file, and back out.

Neither a model's folder nor a checkpoint is trusted, so both are read as data alone.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from rlpipe.config.language import ModelSettings
from rlpipe.errors import InputError, StoreError
from rlpipe.language.header import MODEL_FILES, LanguageHeader, model_folder
from rlpipe.policy.header import read_header
from rlpipe.policy.seal import check_checkpoint, seal_checkpoint, unsealed_metadata
from rlpipe.store.disk import files_below
from rlpipe.store.documents import checksum

_TOKENIZER = "rlpipe.tokenizer"
_CAUSAL: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
# They make transformers import code, or fetch kernels from the hub.
_NAMES_CODE = ("auto_map", "custom_pipelines", "quantization_config", "transformers_weights")

transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]


@dataclass
class LanguageModel:
    network: Any
    tokenizer: Any
    header: LanguageHeader


def from_source(settings: ModelSettings, algorithm: str, max_new_tokens: int) -> LanguageModel:
    folder = model_folder(settings) or _download(settings)
    if not any(folder.glob("*.safetensors")):
        raise InputError(
            f"network.model: {settings.model} has no safetensors weights. Other formats are "
            "pickles, which are never loaded."
        )
    try:
        config = _config(json.loads((folder / "config.json").read_bytes()))
        network = _network(config, folder, use_safetensors=True)
        found = transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False
        )
        backend = found.backend_tokenizer
    except Exception as error:  # transformers has no exception class of its own
        raise InputError(f"network.model: cannot load {settings.model}: {error}") from error
    if found.eos_token is None:
        raise InputError(f"network.model: the tokenizer of {settings.model} has no end token.")
    ends = network.generation_config.eos_token_id
    header = LanguageHeader(
        kind="language",
        algorithm=algorithm,
        config=_inert(json.loads(network.config.to_json_string(use_diff=False))),
        special_tokens={k: v for k, v in found.special_tokens_map.items() if isinstance(v, str)},
        chat_template=found.get_chat_template()
        if settings.chat_template and found.chat_template
        else None,
        stop_tokens=sorted(
            {found.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        ),
        max_new_tokens=max_new_tokens,
    )
    return _assembled(network, backend.to_str(), header)


def _download(settings: ModelSettings) -> Path:
    try:
        patterns = list(MODEL_FILES)
        return Path(
            snapshot_download(
                settings.model,
                revision=settings.revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
            )
        )
    except Exception as error:
        # A hub that cannot be reached may be back on the next try.
        unreachable = isinstance(error, FileNotFoundError | ConnectionError | TimeoutError)
        raise (StoreError if unreachable else InputError)(
            f"network.model: {settings.model} is no folder, and Hugging Face does not give it: "
            f"{str(error).strip().splitlines()[0]}"
        ) from error


def _inert(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    hidden = (key for key in config if key.startswith("_") or key.endswith("_implementation"))
    left_out = {*hidden, *_NAMES_CODE}
    return {key: _inert(value) for key, value in config.items() if key not in left_out}


def _config(document: dict[str, Any]) -> Any:
    if document.get("quantization_config"):
        raise ValueError("its weights are quantized, and cannot be trained")
    if (name := str(document.get("model_type"))) not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers has no model type {name!r}, and remote code is never run")
    config = transformers.CONFIG_MAPPING[name].from_dict(_inert(document))
    if type(config) not in _CAUSAL:
        raise ValueError(f"a {name} model is not a causal language model")
    return config


def _network(config: Any, folder: Path | None, **source: Any) -> Any:
    network, report = _CAUSAL[type(config)].from_pretrained(
        folder, config=config, dtype=torch.float32, output_loading_info=True, **source
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"it lacks {len(missing)} weights, such as {missing[0]}")
    return network


def _assembled(network: Any, vocabulary: str, header: LanguageHeader) -> LanguageModel:
    tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=Tokenizer.from_str(vocabulary),
        chat_template=header.chat_template,
        **{key: token for key, token in header.special_tokens.items() if key.endswith("_token")},
    )
    # In place of the model's own, whose penalties and cut-offs GRPO's ratios know nothing of.
    network.generation_config = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        eos_token_id=header.stop_tokens,
        pad_token_id=tokenizer.eos_token_id,
        max_new_tokens=header.max_new_tokens,
    )
    # For good: dropout would make a response's probability differ from pass to pass.
    return LanguageModel(network.eval(), tokenizer, header)


def save_model(
    path: Path, header: LanguageHeader, weights: dict[str, Tensor], tokenizer: Any
) -> None:
    vocabulary = bytearray(tokenizer.backend_tokenizer.to_str().encode())
    tensors = {name: weight.cpu().contiguous() for name, weight in weights.items()}
    tensors[_TOKENIZER] = torch.frombuffer(vocabulary, dtype=torch.uint8)
    save_file(tensors, path, unsealed_metadata(header))
    seal_checkpoint(path)


def load_model(path: Path, **changes: Any) -> LanguageModel:
    """A checkpoint's model, on the CPU. `changes` apply to its header."""
    header = read_header(path, LanguageHeader).model_copy(update=changes)
    check_checkpoint(path, header)
    try:
        weights = load_file(path)
        vocabulary = weights.pop(_TOKENIZER).numpy().tobytes().decode()
        config = _config(header.config)
        _check_size(config, weights)
        with torch.random.fork_rng(devices=[]):
            return _assembled(_network(config, None, state_dict=weights), vocabulary, header)
    except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _check_size(config: Any, weights: dict[str, Tensor]) -> None:
    """A header must not make us allocate more than its file holds."""
    if getattr(config, "num_hidden_layers", 0) <= len(weights):
        with torch.device("meta"):
            shape = _CAUSAL[type(config)](config)
        if shape.num_parameters() <= sum(map(torch.numel, weights.values())):
            return
    raise ValueError("its header describes a larger model than it holds")


def write_folder(model: LanguageModel, folder: Path) -> None:
    model.network.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    sums = [f"{checksum(file)}  {file.relative_to(folder)}\n" for file in files_below(folder)]
    (folder / "SHA256SUMS").write_text("".join(sorted(sums)))  # for `sha256sum --check`
