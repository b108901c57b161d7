"""`retrain` and `run` agree on what an edit of the user's code changes."""

import pytest
from support.cli import rlpipe
from support.own_code import install
from support.toy import tiny_pipeline

HOOKS = [{"hook": "custom", "class": "own_code:Tally"}]
QUICK = {"frames": 10, "eval_interval": 0}


@pytest.mark.parametrize(
    "sections",
    [
        {"finetune": QUICK | {"hooks": HOOKS}},
        {"finetune": QUICK, "network": {"factory": "own_code:network"}},
    ],
    ids=["hook", "network"],
)
def test_an_edited_module_is_something_new(tmp_path, sections):
    file = tiny_pipeline(install(tmp_path), pretrain={"steps": 20}, **sections)
    assert [rlpipe("retrain", file, "--json").json["retrained"] for _ in range(2)] == [True, False]
    with (tmp_path / "own_code.py").open("a") as module:
        module.write("\nEDITED = True\n")
    tick = rlpipe("retrain", file, "--json").json
    assert (tick["retrained"], tick["finetune"]["reused"]) == (True, False)
