"""Signs that training broke, although every number stayed finite."""

from collections.abc import Sequence

from rlpipe.store.store import Store
from rlpipe.text import percent
from rlpipe.training.metrics import read_points
from rlpipe.validation.evidence import BASELINE, Evidence

ACTOR_GRADIENT = "gradient_norm_actor"
NO_GRADIENT = "the actor got no gradient"
REMEDY = "Lower `learning_rate`."
_SATURATED, _MODERATE = 0.95, 0.5


def stalled(gradient_norms: Sequence[float]) -> bool:
    """Whether the second half of a stage's readings are all zero."""
    return bool(gradient_norms) and not any(gradient_norms[len(gradient_norms) // 2 :])


def stalled_in(store: Store, reference: str | None) -> bool:
    """In that training, or in the one before it if it was too short to read a gradient."""
    if reference is None or (artifact := store.get(reference)) is None:
        return False
    if "metrics.csv" not in artifact.manifest.files:
        return False
    norms = [norm for _, norm in read_points(artifact.path / "metrics.csv").get(ACTOR_GRADIENT, [])]
    earlier = (each for each in artifact.manifest.parents.values() if each.startswith("pretrain/"))
    return stalled(norms) if norms else stalled_in(store, next(earlier, None))


def symptoms(evidence: Evidence) -> list[str]:
    """Of the candidate, each as a clause. Full force is no symptom if the baseline uses it too."""
    share = evidence.test[evidence.candidate].at_bounds or 0
    baseline = evidence.test.get(BASELINE) or evidence.log
    found = [NO_GRADIENT] if evidence.stalled else []
    if share >= _SATURATED and ((baseline and baseline.at_bounds) or 0) < _MODERATE:
        found.append(f"the actor is saturated, with {percent(share)} of its actions on a bound")
    return found
