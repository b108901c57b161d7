"""What a fitted simulator says about itself. Reading it needs no torch."""

from pathlib import Path

from pydantic import BaseModel

from rlpipe.config.env import EnvSettings
from rlpipe.config.validation import Margins
from rlpipe.plant.roles import Roles
from rlpipe.policy.history import Loop
from rlpipe.store.documents import Document, decode

DESCRIPTION_FILE = "simulator.json"
MODELS_FILE = "models.safetensors"
BASELINE_FILE = "baseline.safetensors"
PID_FILE = "pid.safetensors"
LEAST_INDEPENDENT = 0.05
MOST_CONFOUNDING = 2.0
EPISODE_STEPS = 250


class Models(BaseModel):
    """One ensemble and its reward."""

    lags: int
    hinged: bool = False
    """Whether its members are of the kind for inner loops."""
    terms: list[str]
    """Those of the reward formula that are computed."""
    learned_reward: bool
    """Whether a network gives the rest of the reward."""
    learned_ends: bool
    independent: list[float]
    """For each action, the share of its moves that feedback did not cause."""
    against_signs: list[str] = []
    """Each effect that the log clearly shows with another sign than `simulator.signs` gives."""

    def is_excited(self, action: int) -> bool:
        """If not, the log cannot tell the plant from the inverse of its controller."""
        return self.independent[action] >= LEAST_INDEPENDENT


class HeldOutError(BaseModel):
    """Mean absolute errors in a reading's own units, so many steps ahead."""

    steps: int
    model: float
    unchanged: float
    """Of predicting that nothing changes."""
    linear: float | None = None
    """Of a linear model that was fitted to the same rows."""


class Tuning(BaseModel):
    loops: tuple[Loop, ...]
    usual_moves: list[float]
    """Each action's, under them."""


class Description(Document):
    period: float | None
    """The seconds between two steps, where the log has times."""
    roles: Roles
    training: Models
    judge: Models
    horizon: int
    """Steps that cover most of the plant's response to an action."""
    tuned_from: int
    """The judge's first row under the controller that the baseline copies."""
    confounding: float
    """How much moves by hand foretell beyond their effect as actions: about 1 if nothing."""
    clone_is_faithful: bool = False
    """Whether the baseline takes the logged action in most rows."""
    margins: Margins = Margins()
    """That a PID, and a network on top of it, are trained for."""
    clone_bears: Margins = Margins()
    """Those of them that the baseline has. Any other policy is trained for no more."""
    tuning: Tuning | None = None

    @classmethod
    def load(cls, folder: Path) -> "Description":
        file = folder / DESCRIPTION_FILE
        return decode(cls, file.read_bytes(), str(file))

    @property
    def confounded(self) -> bool:
        return self.confounding > MOST_CONFOUNDING

    def knows(self, entry: int) -> bool:
        """Whether the log shows what this entry of an action does."""
        return self.training.is_excited(entry) and not self.confounded


def env_settings(simulator: Path, dataset: Path) -> EnvSettings:
    """The simulator as an environment, from the folders that `fit` and `ingest` wrote."""
    return EnvSettings(
        factory="rlpipe.plant.gym_env:LearnedEnv",
        kwargs={"simulator": str(simulator), "dataset": str(dataset)},
        max_episode_steps=EPISODE_STEPS,
    )
