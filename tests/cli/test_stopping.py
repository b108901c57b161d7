"""However a command is ended, its status, its reply and its record say so."""

import json
import os
import signal
import sys
from contextlib import suppress

import pytest
from support.cli import rlpipe, rlpipe_process
from support.toy import tiny_pipeline

from rlpipe.operations.stopping import Terminated, interrupted_by_sigterm
from rlpipe.store.registry import Registry
from rlpipe.store.store import Store

BRIEF = {"pretrain": {"steps": 5, "eval_interval": 0}, "finetune": None}


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def ending_in(stage, end, patch):
    """Calls `end` in the middle of the stage's work."""
    build = Store.build

    def building(store, recipe, make, *more, **options):
        def ending(workspace):
            summary = make(workspace)
            if recipe.stage == stage:
                end()
            return summary

        return build(store, recipe, ending, *more, **options)

    patch.setattr(Store, "build", building)
    if stage == "promote":
        patch.setattr(Registry, "change", lambda *_, **__: end())


def last_run(file):
    return rlpipe("runs", file, "--json").json["runs"][0]


def test_sigterm_in_any_stage_is_an_error_and_the_next_run_goes_on(tmp_path):
    file = tiny_pipeline(tmp_path, **BRIEF, gate={"baseline": None})
    handler = signal.getsignal(signal.SIGTERM)
    for stage in ("ingest", "pretrain", "validate", "promote"):
        with pytest.MonkeyPatch.context() as patch:
            ending_in(stage, terminate, patch)
            outcome = rlpipe("run", file, "--json")
        assert (outcome.status, "SIGTERM" in json.loads(outcome.out)["error"]) == (1, True)
        record = last_run(file)
        assert (record["state"], stage in record["stages"]) == ("stopped", False)
    assert signal.getsignal(signal.SIGTERM) == handler
    assert rlpipe("run", file, "--json").json["validate"]["reused"]


def test_sigterm_ends_a_real_process_with_a_reply(tmp_path):
    file = tiny_pipeline(tmp_path, env={"factory": "slow:make"})
    (tmp_path / "slow.py").write_text(
        "import os, time\ndef make():\n    os.kill(os.getpid(), 15)\n    time.sleep(60)\n"
    )
    outcome = rlpipe_process("ingest", file, "--json")
    assert (outcome.status, "SIGTERM" in json.loads(outcome.out)["error"]) == (1, True)
    assert last_run(file)["state"] == "stopped"


def test_a_second_sigterm_does_not_cut_the_clean_up():
    cleaned = []
    with suppress(Terminated), interrupted_by_sigterm():
        try:
            terminate()
        finally:
            terminate()
            cleaned.append(sys.exception())
    assert [type(each) for each in cleaned] == [Terminated]


@pytest.mark.parametrize("status", [0, None, 3, "goodbye"])
def test_an_exit_from_a_users_code_is_a_failure(tmp_path, monkeypatch, status):
    file = tiny_pipeline(tmp_path, **BRIEF)
    ending_in("ingest", lambda: sys.exit(status), monkeypatch)
    outcome = rlpipe("run", file, "--json", "--require-promotion")
    assert (outcome.status, "SystemExit" in json.loads(outcome.out)["error"]) == (1, True)
    assert last_run(file)["state"] == "failed"


def test_a_run_that_reused_everything_says_so_and_its_record_is_not_kept(tmp_path):
    file = tiny_pipeline(tmp_path, **BRIEF, gate={"baseline": None})
    assert all(rlpipe("run", file, "--json").json["promote"]["promoted"] for _ in range(2))
    second, first = (line for line in rlpipe("runs", file).out.splitlines() if "done" in line)
    assert ("done, reused" in second, "promoted" in second) == (True, False)
    assert "done, promoted version 1" in first
    rlpipe("gc", file, "--keep-days", 0, "--keep-runs", 0)
    assert [run["id"] for run in rlpipe("runs", file, "--json").json["runs"]] == first.split()[:1]
