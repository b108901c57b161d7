"""A simulator as tensors, and the folder that the `fit` stage leaves."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, random

from rlpipe.data.dataset import Dataset
from rlpipe.plant.description import BASELINE_FILE, MODELS_FILE, Description, Models
from rlpipe.plant.dynamics import Actuator
from rlpipe.plant.log import PlantLog, split
from rlpipe.plant.model.ensemble import Ensemble
from rlpipe.plant.model.reward import Reward
from rlpipe.plant.simulator import Simulator

Tensors = dict[str, Tensor]


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": each.contiguous() for name, each in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {name[len(start) :]: each for name, each in tensors.items() if name.startswith(start)}


def packed(actuator: Actuator, ensemble: Ensemble, reward: Reward) -> Tensors:
    faults = {"slew": actuator.slew, "stiction": actuator.stiction}
    return (
        with_prefix("ensemble", {str(n): each for n, each in enumerate(ensemble.weights)})
        | {"seen": ensemble.seen, "centre": ensemble.centre, "reach": ensemble.reach}
        | {name: each.clone() for name, each in faults.items() if each is not None}
        | with_prefix("reward", reward.state_dict())
    )


def unpacked(models: Models, tensors: Tensors, log: PlantLog) -> Simulator:
    with random.fork_rng(devices=[]):
        reward = Reward(log.spaces, models.terms, models.learned_reward, models.learned_ends)
    reward.requires_grad_(False).load_state_dict(under("reward", tensors))
    stored = under("ensemble", tensors)
    weights = [stored[str(n)] for n in range(len(stored))]
    inputs = tensors["seen"], tensors["centre"], tensors["reach"]
    ensemble = Ensemble(*inputs, weights, models.lags, models.hinged)
    actuator = Actuator(tensors.get("slew"), tensors.get("stiction"))
    return Simulator(actuator, ensemble, reward, log, whole=log)


@dataclass(frozen=True)
class Fitted:
    description: Description
    for_training: Simulator
    for_judging: Simulator
    baseline: Path
    """A clone of the controller that ran last."""

    @classmethod
    def load(cls, folder: Path, dataset: Dataset) -> "Fitted":
        described, tensors = Description.load(folder), load_file(folder / MODELS_FILE)
        whole, learning, judged = split(dataset, described.roles)
        return cls(
            described,
            unpacked(described.training, under("training", tensors), whole).on(learning),
            unpacked(described.judge, under("judge", tensors), whole).on(judged),
            folder / BASELINE_FILE,
        )

    @property
    def model(self) -> Simulator:
        """The one that training uses, on all the rows that it was fitted to."""
        return self.for_training.on(self.for_training.known)
