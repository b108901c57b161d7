"""A simulator as tensors, and the folder that the `fit` stage leaves."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, random

from rlpipe.data.dataset import Dataset
from rlpipe.plant.description import (
    BASELINE_FILE,
    DESCRIPTION_FILE,
    MODELS_FILE,
    Description,
    Models,
)
from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog, judged_rows, learning_rows
from rlpipe.plant.model.ensemble import Ensemble
from rlpipe.plant.model.regression import Regression
from rlpipe.plant.model.reward import Reward
from rlpipe.plant.simulator import Simulator
from rlpipe.store.documents import decode

Tensors = dict[str, Tensor]


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": each.contiguous() for name, each in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def packed(simulator: Simulator) -> tuple[Models, Tensors]:
    ensemble, reward, slew = simulator.dynamics, simulator.reward, simulator.actuator.slew
    assert isinstance(ensemble, Ensemble)
    regression = Regression(simulator.log, ensemble.memory, simulator.starting_rows())
    models = Models(
        lags=ensemble.memory,
        terms=[term.text for term in reward.terms],
        learned_reward=reward.rest is not None,
        learned_ends=reward.ends is not None,
        independent=regression.independent_shares().tolist(),
    )
    tensors = {f"ensemble.{n}": each for n, each in enumerate(ensemble.tensors)}
    tensors |= {} if slew is None else {"slew": slew}
    return models, tensors | with_prefix("reward", reward.state_dict())


def unpacked(models: Models, tensors: Tensors, log: PlantLog) -> Simulator:
    with random.fork_rng(devices=[]):
        reward = Reward(log.spaces, models.terms, models.learned_reward, models.learned_ends)
    reward.requires_grad_(False).load_state_dict(under("reward", tensors))
    weights = under("ensemble", tensors)
    ensemble = Ensemble([weights[str(n)] for n in range(len(weights))], models.lags)
    return Simulator(Actuator(tensors.get("slew")), ensemble, reward, log)


@dataclass(frozen=True)
class Fitted:
    description: Description
    for_training: Simulator
    for_judging: Simulator
    baseline: Path
    """A clone of the controller that ran last."""

    @classmethod
    def load(cls, folder: Path, dataset: Dataset) -> "Fitted":
        file, tensors = folder / DESCRIPTION_FILE, load_file(folder / MODELS_FILE)
        described = decode(Description, file.read_bytes(), str(file))
        learning, judged = (
            PlantLog(dataset, rows(dataset), described.roles)
            for rows in (learning_rows, judged_rows)
        )
        return cls(
            described,
            unpacked(described.training, under("training", tensors), learning),
            unpacked(described.judge, under("judge", tensors), judged),
            folder / BASELINE_FILE,
        )
