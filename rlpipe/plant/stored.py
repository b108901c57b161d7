"""A simulator as tensors, and the folder that the `fit` stage leaves."""

from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, random

from rlpipe.data.dataset import Dataset
from rlpipe.plant.description import BASELINE_FILE, MODELS_FILE, Models, read_description
from rlpipe.plant.log import Log, Roles
from rlpipe.plant.model.ensemble import Ensemble
from rlpipe.plant.model.regression import Regression
from rlpipe.plant.model.reward import Reward
from rlpipe.plant.simulator import Simulator
from rlpipe.plant.split import judged_rows, learning_rows
from rlpipe.spaces.specs import Spaces

Tensors = dict[str, Tensor]


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": each.contiguous() for name, each in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def packed(simulator: Simulator) -> tuple[Models, Tensors]:
    ensemble, reward, log = simulator.ensemble, simulator.reward, simulator.log
    models = Models(
        lags=ensemble.lags,
        terms=[term.text for term in reward.terms],
        learned_reward=reward.rest is not None,
        learned_ends=reward.ends is not None,
        independent=Regression(log, ensemble.lags, simulator.starting_rows())
        .independent_shares()
        .tolist(),
    )
    tensors = with_prefix("ensemble", ensemble.tensors()) | {"slew": simulator.slew}
    return models, tensors | with_prefix("reward", reward.state_dict())


def unpacked(models: Models, tensors: Tensors, spaces: Spaces, log: Log) -> Simulator:
    with random.fork_rng(devices=[]):
        reward = Reward(spaces, models.terms, models.learned_reward, models.learned_ends)
    reward.load_state_dict(under("reward", tensors))
    ensemble = Ensemble.of(under("ensemble", tensors), models.lags)
    return Simulator(ensemble, reward.requires_grad_(False), log, tensors["slew"])


class Fitted:
    def __init__(self, folder: Path, dataset: Dataset) -> None:
        self.description = read_description(folder)
        self.horizon, self.baseline = self.description.horizon, folder / BASELINE_FILE
        self._dataset, self._tensors = dataset, load_file(folder / MODELS_FILE)

    @cached_property
    def for_training(self) -> Simulator:
        return self._simulator("training", learning_rows(self._dataset))

    @cached_property
    def for_judging(self) -> Simulator:
        return self._simulator("judge", judged_rows(self._dataset))

    def _simulator(self, name: str, rows: slice) -> Simulator:
        described = self.description
        log = Log(self._dataset, rows, Roles(described.exogenous, described.setpoints))
        return unpacked(getattr(described, name), under(name, self._tensors), described.spaces, log)
