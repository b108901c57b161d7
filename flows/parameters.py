"""Which pipeline a flow run is for, and which of its overrides can be trusted."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from rlpipe.config.base import is_url
from rlpipe.config.overrides import check_untrusted
from rlpipe.errors import InputError
from rlpipe.operations.starter import SAMPLE
from rlpipe.store.secrets import redact

_VARIABLE = "RLPIPE_PINNED"

Location = Annotated[str, BeforeValidator(lambda it: str(it) if isinstance(it, Path) else it)]


def data_folder() -> Path:
    """For what belongs to no pipeline's store."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "rlpipe"


def pin(pipeline: str, overrides: Sequence[str]) -> dict[str, str]:
    """A job's environment, which ties it to one pipeline and its operator's own overrides.

    A job variable can already replace the job's command, so it is trusted where a parameter is not.
    """
    for text in (pipeline, *overrides):
        if redact(text) != text:
            raise InputError(
                f"{redact(text)} holds a credential, which the Prefect server would store and "
                "show. Give it to the workers in their environment instead."
            )
    # Prefect would read a pair of braces as a placeholder of its own.
    text = json.dumps([pipeline, *overrides]).replace("{", "\\u007b")
    return {_VARIABLE: text}


def resolve(
    pipeline: str | None, overrides: Sequence[str] | None, deployed: bool
) -> tuple[str, list[str]]:
    """A flow's parameters as a pipeline's location and overrides. A deployment's are checked."""
    own: list[str] = []
    if deployed and (pinned := os.environ.get(_VARIABLE)):
        location, *own = json.loads(pinned)
        if pipeline not in (None, location):
            raise InputError(f"This deployment runs only {location}.")
    elif not pipeline:
        location = str(SAMPLE / "pipeline.yaml")
        own = [f"store={json.dumps(str(data_folder() / 'demo'), ensure_ascii=False)}"]
    elif deployed and not (is_url(pipeline) or Path(pipeline).expanduser().is_absolute()):
        raise InputError(
            f"{pipeline} is relative, and a worker runs in a temporary folder. "
            "Give the pipeline file's absolute path or its URL."
        )
    else:
        location = pipeline
    if deployed:
        for override in overrides or ():
            check_untrusted(override)
    return location, [*own, *(overrides or ())]
