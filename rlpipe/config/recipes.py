"""Named sets of settings. Whatever the pipeline file itself says is laid over them."""

from collections.abc import Set
from functools import partial
from typing import Any, Literal

from rlpipe.config.algorithms import FinetuneAuto, PretrainAuto
from rlpipe.config.schema import keys_of
from rlpipe.config.simulator import FinetuneBPTT, PretrainClone

RecipeName = Literal["auto", "guarded", "rebrac", "sac", "iql", "cal_ql", "rlpd", "wsrl"]

_UNGUARDED = {
    "algorithm": "sac",
    "guard": None,
    "average_rate": None,
    "critic_warmup": 0,
    "n_step": 1,
}
_HALF_AND_HALF = {"offline_fraction": 0.5, "anneal": "constant"}
_SLOW_ACTOR = {"actor": {"learning_rate": 1e-4}, "temperature": {"learning_rate": 1e-4}}
_CAL_QL = {
    "algorithm": "cql",
    "calibrated": True,
    "penalty": 1.0,
    "learning_rate": 3e-4,
    "max_backup": True,
    "n_step": 1,
    "optimizers": _SLOW_ACTOR,
}

RECIPES: dict[str, dict[str, Any]] = {
    "auto": {},
    "guarded": {},
    "rebrac": {
        "network": {"hidden": [128, 128]},
        "pretrain": {"algorithm": "rebrac"},
        "finetune": {"algorithm": "rebrac", "guard": {"radius": 0.15}},
    },
    "sac": {"finetune": {**_UNGUARDED, "alpha": 1.0, "entropy_backup": True, "actor_interval": 1}},
    "iql": {"finetune": {"algorithm": "iql", **_HALF_AND_HALF}},
    "cal_ql": {"pretrain": _CAL_QL, "finetune": {**_CAL_QL, **_HALF_AND_HALF}},
    "rlpd": {
        "network": {"critics": 10},
        "pretrain": None,
        "finetune": {
            **_UNGUARDED,
            **_HALF_AND_HALF,
            "alpha": 1.0,
            "entropy_backup": True,
            "target_entropy": -0.5,
            "target_critics": 2,
            "actor_critics": "mean",
            "updates_per_frame": 20,
            "actor_interval": 20,
            "random_frames": 5_000,
            "learning_starts": 5_000,
        },
    },
    "wsrl": {
        "network": {"critics": 10},
        "pretrain": {**_CAL_QL, "target_critics": 2},
        "finetune": {
            **_UNGUARDED,
            "offline_fraction": 0.0,
            "target_critics": 2,
            "updates_per_frame": 4,
            "actor_interval": 4,
            "learning_starts": 5_000,
            "optimizers": _SLOW_ACTOR,
        },
    },
}


def with_recipe(document: dict[str, Any]) -> dict[str, Any]:
    merged: dict[str, Any] = _overlay(RECIPES.get(str(document.get("recipe")), {}), document)
    if _is_plant_table(merged):
        merged = {"simulator": {}} | merged
    if merged.get("simulator") is not None:
        merged = _overlay(_simulated(merged), merged)
    elif merged.get("recipe", "auto") == "auto":
        merged = _overlay(_automatic(merged), merged)
    return merged


def _takes(document: dict[str, Any], name: str, keys: Set[str], algorithm: str) -> bool:
    """A key that only SAC or IQL takes still asks for that one."""
    section = document.get(name, {})
    if not isinstance(section, dict):
        return False
    return bool(
        section["algorithm"] == algorithm if "algorithm" in section else keys >= section.keys()
    )


def _automatic(document: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        name: {"algorithm": "auto"}
        for name, section in (("pretrain", PretrainAuto), ("finetune", FinetuneAuto))
        if _takes(document, name, keys_of(section).keys(), "auto")
    }
    return defaults | ({"network": {"hidden": [128, 128]}} if "pretrain" in defaults else {})


def _is_plant_table(document: dict[str, Any]) -> bool:
    """Whether there is nothing to go on but a table, and that no agent's record of transitions."""
    data, validation = document.get("data"), document.get("validation")
    estimator = validation.get("estimator") if isinstance(validation, dict) else None
    if document.get("env") or estimator not in (None, "simulator") or not isinstance(data, dict):
        return False
    columns = data.get("columns")
    named = {role for role in columns if columns[role]} if isinstance(columns, dict) else set()
    of_an_agent = named & {"episode", "next_observation", "action_mask"}
    return bool(data.get("reward") or data.get("grid") or (named and not of_an_agent))


def _simulated(document: dict[str, Any]) -> dict[str, Any]:
    """The defaults with `simulator`."""
    takes = partial(_takes, document)
    defaults: dict[str, Any] = {"history": "auto", "network": {"hidden": [64, 64]}}
    of_bptt = keys_of(FinetuneBPTT).keys() - {"frames", "envs", "floor"}
    finetune = document.get("finetune", {})
    if document.get("env") is not None:
        if isinstance(finetune, dict) and finetune.get("algorithm") != "bptt":
            defaults["rehearse"] = (
                {"algorithm": "bptt"} if takes("rehearse", of_bptt, "bptt") else {}
            )
    elif finetune is None or takes("finetune", of_bptt, "bptt"):
        defaults["finetune"] = {"algorithm": "bptt"}
        if takes("pretrain", keys_of(PretrainClone).keys() - {"n_step", "target_rate"}, "clone"):
            defaults["pretrain"] = {"algorithm": "clone"}
    return defaults


def _overlay(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    if "algorithm" in under and over.get("algorithm", under["algorithm"]) != under["algorithm"]:
        return over  # the recipe's settings for this stage belong to another algorithm
    return under | {key: _overlay(under.get(key), value) for key, value in over.items()}
