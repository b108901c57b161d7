"""The section of an algorithm from outside the package: ours, joined with the settings it adds."""

from typing import Any, ClassVar

from pydantic import ValidationError, ValidationInfo, WrapSerializer, WrapValidator
from pydantic_core import InitErrorDetails

from rlpipe.config import schema
from rlpipe.config.base import Settings
from rlpipe.config.explain import nearest
from rlpipe.config.stage import OfflineSettings, OffPolicySettings, Plugin
from rlpipe.plugins import import_named, target_of

ENTRY_POINTS = "rlpipe.algorithms"
Base = type[OfflineSettings] | type[OffPolicySettings]


def or_a_plugin(base: Base, ours: Any, default: str) -> WrapValidator:
    """`ours` is the union of the built-in sections."""
    built_in = schema.choices_among(schema.types_at(ours, ("algorithm",)))

    def section_or_plugin(section: Any, check: Any, info: ValidationInfo) -> Any:
        if not isinstance(section, dict):
            return check(section)
        section = {"algorithm": default, **section}
        name = section["algorithm"]
        if not isinstance(name, str) or name in built_in:
            return check(section)
        target = target_of(name, ENTRY_POINTS)
        return _checked(base, target, section, info.context) if target else check(section)

    return WrapValidator(section_or_plugin)


def _dump(section: Any, dump: Any, info: Any) -> Any:
    is_plugin = getattr(section, "plugin", None)
    options = {"mode": info.mode, "exclude_defaults": info.exclude_defaults}
    return section.model_dump(**options) if is_plugin else dump(section)


DUMPS_PLUGINS = WrapSerializer(_dump)


def _checked(base: Base, target: str, section: dict[str, Any], context: Any) -> Any:
    loss = import_named(
        target, f"{base.stage}.algorithm", Settings.model_validate({}, context=context)
    )
    # It cannot be imported here, since the settings need no torch.
    if "rlpipe.training.loss.Loss" not in _ancestors(loss):
        raise ValueError(f"`algorithm`: {target} is not a subclass of rlpipe.extend.Loss")
    own = getattr(loss, "Settings", None)
    if own is not None and "rlpipe.config.base.Settings" not in _ancestors(own):
        raise ValueError(f"{target}.Settings is not a subclass of rlpipe.extend.Settings")

    class Joined(*filter(None, [own, base])):  # type: ignore[misc]
        plugin: ClassVar[Plugin] = Plugin(target, loss)

    try:
        return Joined.model_validate(section, context=context)
    except ValidationError as failure:
        known = list(schema.keys_of(Joined))
        errors = [_explained(error, known) for error in failure.errors()]
        raise ValidationError.from_exception_data(target, errors) from None


def _ancestors(kind: Any) -> list[str]:
    return [f"{each.__module__}.{each.__name__}" for each in getattr(kind, "__mro__", ())]


def _explained(error: Any, known: list[str]) -> InitErrorDetails:
    """In words of our own, since the built-in sections would suggest the wrong keys."""
    text = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "extra_forbidden":
        close = nearest(str(error["loc"][-1]), known)
        hint = f"Did you mean `{close}`?" if close else f"The keys here are {', '.join(known)}"
        text = f"unknown key. {hint}" if len(error["loc"]) == 1 else "unknown key"
    elif error["type"] == "missing":
        return {"type": "missing", "loc": error["loc"], "input": error["input"]}
    context = {"error": ValueError(text)}
    return {"type": "value_error", "loc": error["loc"], "input": error["input"], "ctx": context}
