"""Hooks of the user's own."""

from typing import Any

from torchrl.trainers import TrainerHookBase

from rlpipe.config.hooks import CustomHookSettings
from rlpipe.errors import InputError
from rlpipe.plugins import import_named
from rlpipe.training.hooks.base import Hook
from rlpipe.training.state import pack
from rlpipe.training.trainer import Trainer

_METHODS = ("register", "state_dict", "load_state_dict")


def hook_class(settings: CustomHookSettings, place: str) -> Any:
    """Nothing is called until it is known to be a hook."""
    found = import_named(settings.name, place, settings)
    if not (isinstance(found, type) and issubclass(found, TrainerHookBase)):
        raise InputError(
            f"{place}: {settings.name} is not a subclass of torchrl.trainers.TrainerHookBase."
        )
    if lacking := [m for m in _METHODS if getattr(found, m) is getattr(TrainerHookBase, m)]:
        raise InputError(f"{place}: {settings.name} must define {', '.join(lacking)}.")
    return found


class CustomHook(Hook):
    """Makes the user's hook, and lets it register itself."""

    def __init__(self, settings: CustomHookSettings) -> None:
        self._settings = settings

    def register(self, trainer: Trainer, name: str) -> None:
        settings, kind = self._settings, hook_class(self._settings, name)
        trainer.optimization_stepper.expect_changes()
        try:
            hook = kind(**settings.kwargs)
            hook.register(trainer, name)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"{name}: {settings.name}: {cause}") from error
        if not any(module is hook for module in trainer._modules.values()):
            trainer.register_module(name, hook)  # so that its state resumes
        try:
            pack(hook.state_dict())
        except TypeError as error:
            raise InputError(
                f"{name}: the state of {settings.name} cannot be saved: {error}. Keep it to "
                "tensors, numbers, text, lists and dicts."
            ) from None
