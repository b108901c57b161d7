"""A trained language model as a plain function of prompts."""

from collections.abc import Sequence

from rlpipe.errors import InputError
from rlpipe.language.model import LanguageModel
from rlpipe.language.tokens import prompt_ids, respond, text_of

BATCH = 16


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
