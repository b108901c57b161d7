"""The terms of a verdict or a retraining: a digest of the settings, which outlasts an upgrade.

Each release digests settings in its own way. If that counted as a change, every upgrade would give
a refused candidate another chance.
"""

from functools import cache
from importlib.metadata import version
from typing import Any

from rlpipe.config.recipes import with_recipe
from rlpipe.stages.base import Run
from rlpipe.store.documents import digest_of
from rlpipe.store.runs import list_runs
from rlpipe.store.secrets import redact


@cache
def _release() -> str:
    return version("rlpipe")


def terms_from(*settings: Any) -> str:
    return f"{_release()} {digest_of(settings)[:20]}"


def only_upgraded(run: Run, terms: str, validation: str | None, **scope: Any) -> bool:
    """Whether another release made these terms, and the user has changed no setting since.

    The run that made `validation` has the settings on record. `scope` chooses among them, as for
    pydantic's `model_dump`.
    """
    if terms.startswith(f"{_release()} "):
        return False
    records = list_runs(run.store, run.settings.name)
    ended = (each for each in records if each.ended and validation in each.uses)
    if (record := next(ended, None)) is None:
        return True
    # Defaults may have changed, so only what the user wrote or took off the gate counts.
    written = redact(run.settings.model_dump(mode="json", exclude_unset=True, **scope))
    gate = run.settings.gate.as_json()
    unchanged = _within(_without(written, with_recipe({})), record.settings)
    return unchanged and _within(record.settings["gate"], redact(gate))


def _without(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The default recipe's settings look as if the user had written them."""
    return {
        key: _without(value, defaults.get(key, {})) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in defaults or value != defaults[key]
    }


def _within(part: Any, whole: Any) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(_within(value, whole.get(key)) for key, value in part.items())
    if isinstance(part, list) and isinstance(whole, list) and len(part) == len(whole):
        return all(map(_within, part, whole))
    return bool(part == whole)
