import json
import os
import re
import subprocess
import sys

# Each library is imported only once its switch is seen to be off, so a failure reports to nobody.
ASK_THE_LIBRARIES = """
import json, os, sys
assert os.environ["DO_NOT_TRACK"] == os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
assert os.environ["WANDB_ERROR_REPORTING"] == "false"
from huggingface_hub import constants
from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY
from prefect._internal.analytics.enabled import is_telemetry_enabled
from prefect.settings import get_current_settings
from wandb.env import error_reporting_enabled
prefect = get_current_settings()
print(json.dumps({
    "hub": not constants.HF_HUB_DISABLE_TELEMETRY,
    "mlflow": not MLFLOW_DISABLE_TELEMETRY.get(),
    "prefect": is_telemetry_enabled(),
    "prefect's server": prefect.server.analytics_enabled,
    "prefect's traces": prefect.cloud.enable_orchestration_telemetry,
    "prefect's metrics": prefect.telemetry.enable_resource_metrics,
    "wandb": error_reporting_enabled(),
}))
"""


def python(program, *arguments, **variables):
    switch = re.compile("TELEMETRY|DO_NOT_TRACK|ANALYTICS|ERROR_REPORTING|^CI$")
    plain = {name: value for name, value in os.environ.items() if not switch.search(name)}
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, env=plain | variables, text=True)


def test_no_library_reports_from_a_child_of_a_program_that_imported_rlpipe():
    parent = "import subprocess, sys, rlpipe; subprocess.check_call(sys.argv[1:])"
    reports = json.loads(python(parent, sys.executable, "-c", ASK_THE_LIBRARIES))
    assert [library for library, on in reports.items() if on] == []


def test_nor_does_the_hub_where_it_was_imported_first():
    program = "from huggingface_hub import constants as hub; import rlpipe; "
    assert python(program + "print(hub.HF_HUB_DISABLE_TELEMETRY)") == "True\n"


def test_a_switch_that_the_user_set_stays():
    program = "import os, rlpipe; print(os.environ['WANDB_ERROR_REPORTING'])"
    assert python(program, WANDB_ERROR_REPORTING="true") == "true\n"
