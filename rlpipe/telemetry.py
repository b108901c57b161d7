"""Turns off the usage reports of the libraries that rlpipe loads."""

import os
import sys

SWITCHES = {
    "DO_NOT_TRACK": "1",  # Prefect's client
    "HF_HUB_DISABLE_TELEMETRY": "1",  # the hub, its Xet client and transformers
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "WANDB_ERROR_REPORTING": "false",
}
_HUB = "huggingface_hub.constants"


def turn_off() -> None:
    """Through the environment, which child processes inherit. A value that the user set stays."""
    unset = {name: value for name, value in SWITCHES.items() if not os.environ.get(name)}
    os.environ.update(unset)
    # These two read their switch as they are imported, which the user's program may have done.
    if "ORT_DISABLE_TELEMETRY" in unset and (runtime := sys.modules.get("onnxruntime")):
        runtime.disable_telemetry_events()
    if "HF_HUB_DISABLE_TELEMETRY" in unset and (hub := sys.modules.get(_HUB)):
        vars(hub)["HF_HUB_DISABLE_TELEMETRY"] = True
