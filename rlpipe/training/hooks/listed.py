"""The hooks that a stage's `hooks` list names."""

from rlpipe.config import hooks as listed
from rlpipe.config.stage import Section
from rlpipe.seeds import derive_seed
from rlpipe.training.hooks.base import Hook
from rlpipe.training.hooks.custom import CustomHook
from rlpipe.training.hooks.evaluation import Evaluation, Player
from rlpipe.training.hooks.logging import Log
from rlpipe.training.hooks.snapshots import Snapshots
from rlpipe.training.hooks.stopping import EarlyStopping
from rlpipe.training.loss import Loss, Objective


def listed_hooks(section: Section, loss: Objective) -> dict[str, Hook]:
    return {f"{section.stage}.hooks.{n}": _hook(each, loss) for n, each in enumerate(section.hooks)}


def _hook(settings: listed.HookSettings, loss: Objective) -> Hook:
    match settings:
        case listed.SnapshotSettings():
            return Snapshots(settings)
        case listed.EarlyStoppingSettings():
            return EarlyStopping(settings)
        case listed.CustomHookSettings():
            return CustomHook(settings)
    assert isinstance(loss, Loss)
    if isinstance(settings, listed.LogSettings):
        return Log(settings, loss)
    seed = derive_seed(loss.job.pipeline.seed, "hook", settings.label)
    exploring = settings.exploration == "random"
    player = Player(loss, settings.episodes, (seed,), settings.info, exploring)
    return Evaluation(player, settings.interval, settings.at_start, settings.label)
