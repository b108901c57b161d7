"""Text to tokens and back, drawing responses, and their probabilities."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpipe.errors import InputError
from rlpipe.language.model import LanguageModel

Ids = list[int]
BATCH = 16


class Texts(NamedTuple):
    """Prompts are padded on the left and responses on the right, so that they meet in one place."""

    prompt: Tensor
    prompt_mask: Tensor
    response: Tensor
    response_mask: Tensor
    advantage: Tensor
    old_log_prob: Tensor
    """Of each of a response's tokens when it was drawn. NaN: the model has not changed since."""
    reference_log_prob: Tensor

    @classmethod
    def padded(
        cls, model: LanguageModel, prompts: Sequence[Ids], responses: Sequence[Ids]
    ) -> "Texts":
        response, mask = _pad(model, responses, "right")
        unknown = torch.full(mask.shape, torch.nan, device=mask.device)
        nothing = torch.zeros(len(mask), device=mask.device)
        return cls(*_pad(model, prompts, "left"), response, mask, nothing, unknown, unknown)

    def split(self, size: int) -> list["Texts"]:
        return list(
            map(Texts._make, zip(*(torch.split(field, size) for field in self), strict=True))
        )


def _pad(model: LanguageModel, rows: Sequence[Ids], side: str) -> tuple[Tensor, Tensor]:
    tensors = [torch.tensor(row, device=model.network.device) for row in rows]
    padded = torch.nn.utils.rnn.pad_sequence(tensors, True, -1, side)
    return padded.where(padded >= 0, model.tokenizer.eos_token_id), padded >= 0


def prompt_ids(model: LanguageModel, prompts: Sequence[str]) -> list[Ids]:
    """Refuses one that leaves no room for a response."""
    tokenizer, texts, chat = model.tokenizer, list(prompts), bool(model.header.chat_template)
    if chat:
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        texts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    rows: list[Ids] = tokenizer(texts, add_special_tokens=not chat)["input_ids"]
    for prompt, row in zip(prompts, rows, strict=True):
        if not row:
            raise InputError(f"The prompt {prompt!r} has no tokens.")
        check_length(model, prompt, len(row) + model.header.max_new_tokens, "env.max_new_tokens")
    return rows


def response_ids(model: LanguageModel, responses: Sequence[str]) -> list[Ids]:
    """Each ends with the end token."""
    rows = model.tokenizer(list(responses), add_special_tokens=False)["input_ids"]
    return [[*row, model.tokenizer.eos_token_id] for row in rows]


def check_length(model: LanguageModel, prompt: str, length: int, what: str) -> None:
    most = getattr(model.network.config, "max_position_embeddings", None)
    if most and length > most:
        raise InputError(
            f"The prompt {prompt[:80]!r} with {what} takes {length:,} tokens, and the model has "
            f"room for {most:,}."
        )


@torch.no_grad()
def respond(
    model: LanguageModel, prompts: Sequence[Ids], batch: int, temperature: float = 0.0
) -> list[Ids]:
    """Up to and with the stop token. At temperature 0, each token is the likeliest."""
    drawing = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
    responses = []
    for start in range(0, len(prompts), batch):
        ids, mask = _pad(model, prompts[start : start + batch], "left")
        rows = model.network.generate(input_ids=ids, attention_mask=mask.long(), **drawing)
        for row in rows[:, ids.shape[1] :].tolist():
            stops = (place for place, token in enumerate(row) if token in model.header.stop_tokens)
            responses.append(row[: next(stops, len(row)) + 1])
    return responses


def text_of(model: LanguageModel, response: Ids) -> str:
    return str(model.tokenizer.decode(response, skip_special_tokens=True))


def log_probs(network: Any, texts: Texts, temperature: float = 1.0) -> Tensor:
    """Of each of the responses' tokens, and 0 for padding."""
    mask = torch.cat([texts.prompt_mask, texts.response_mask], 1)[:, :-1].long()
    length = texts.response.shape[1]
    logits = network(
        input_ids=torch.cat([texts.prompt, texts.response], 1)[:, :-1],
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp_min(0),
        logits_to_keep=length,
        use_cache=False,
    ).logits[:, -length:]
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float() / temperature, texts.response.flatten(), reduction="none"
    )
    return -losses.view_as(texts.response) * texts.response_mask


class LanguagePolicy:
    """Call it with a prompt or a list of them. It always takes the likeliest token."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def __call__(self, prompt: str | Sequence[str]) -> str | list[str]:
        return self.answers([prompt])[0] if isinstance(prompt, str) else self.answers(prompt)

    def answers(self, prompts: Sequence[str]) -> list[str]:
        if not (isinstance(prompts, Sequence) and all(isinstance(p, str) for p in prompts)):
            raise InputError("A language model's policy takes a prompt as text, or a list of them.")
        responses = respond(self._model, prompt_ids(self._model, prompts), BATCH) if prompts else []
        return [text_of(self._model, response) for response in responses]
