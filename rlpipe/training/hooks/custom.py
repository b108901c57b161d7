"""Hooks of the user's own."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torchrl.trainers import TrainerHookBase

from rlpipe.config.hooks import CustomHookSettings
from rlpipe.data.dataset import Layout
from rlpipe.envs.code import import_named
from rlpipe.errors import InputError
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


def add_custom_hook(trainer: Trainer, settings: CustomHookSettings, place: str) -> None:
    kind = hook_class(settings, place)
    trainer.optimization_stepper.expect_changes()
    try:
        hook = kind(**settings.kwargs)
        hook.register(trainer, place)
    except Exception as error:
        raise InputError(f"{place}: {settings.name}: {type(error).__name__}: {error}") from error
    if not any(module is hook for module in trainer.modules_of(kind)):
        trainer.register_module(place, hook)  # so that its state resumes
    try:
        pack(hook.state_dict())
    except TypeError as error:
        raise InputError(
            f"{place}: the state of {settings.name} cannot be saved: {error}. Keep it to tensors, "
            "numbers, text, lists and dicts."
        ) from None


def named_frames(frames: TensorDictBase, layout: Layout) -> TensorDictBase:
    """A tick's packed rows under TorchRL's keys, in raw units."""
    rows = frames["row"]
    after = {
        "observation": rows[:, layout.next_observation],
        "reward": rows[:, layout.reward, None],
        "terminated": rows[:, layout.terminated, None] > 0,
        "done": rows[:, layout.last, None] > 0,
    }
    named = {"observation": rows[:, layout.observation], "action": rows[:, layout.action]}
    return TensorDict({**named, "next": after}, frames.shape)
