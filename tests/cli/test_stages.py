from pathlib import Path

import pytest
from support.cli import rlpipe
from support.toy import tiny_pipeline, write_log

from rlpipe.cli.app import COMMANDS


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    return rlpipe("run", tiny_pipeline(tmp_path_factory.mktemp("elsewhere")), "--json").json


def weights(stage):
    return Path(stage["policy"]).read_bytes()


def test_the_stages_one_by_one_equal_a_run_and_name_what_is_missing(tmp_path, elsewhere):
    file, results = tiny_pipeline(tmp_path), {}

    def advice(command):
        outcome = rlpipe(command, file)
        assert outcome.status == 2
        return outcome.err

    assert "`rlpipe pretrain` first" in advice("finetune")
    assert "`rlpipe pretrain` first" in advice("validate")
    for stage in ("ingest", "pretrain", "finetune"):
        results[stage] = rlpipe(stage, file, "--json").json
    assert "`rlpipe validate` first" in advice("promote")
    assert rlpipe("validate", file, "--json").json["scores"] == elsewhere["validate"]["scores"]
    assert weights(rlpipe("promote", file, "--json").json) == weights(elsewhere["promote"])
    assert weights(results["finetune"]) == weights(elsewhere["finetune"])


def test_a_pretrained_policy_can_be_judged_before_fine_tuning(tmp_path):
    file = tiny_pipeline(tmp_path)
    pretrained = rlpipe("pretrain", file, "--json").json
    scored = rlpipe("validate", file, "--json")
    assert scored.json["scores"].keys() == {"pretrained", "baseline"}
    assert "`rlpipe finetune` has not run" in scored.err
    assert weights(rlpipe("promote", file, "--json").json) == weights(pretrained)


def test_from_takes_paths_that_start_at_the_working_folder(tmp_path, elsewhere, monkeypatch):
    file = tiny_pipeline(tmp_path)
    monkeypatch.chdir(elsewhere["pretrain"]["path"])
    tuned = rlpipe("finetune", file, "--from", "policy.safetensors", "--json").json
    assert weights(tuned) == weights(elsewhere["finetune"])
    scored = rlpipe("validate", file, "--from", tuned["path"], "--json").json
    assert scored["scores"].keys() == {"finetuned", "baseline"}
    assert weights(rlpipe("promote", file, "--from", scored["path"], "--json").json) == weights(
        tuned
    )
    assert not (tmp_path / "runs" / "_artifacts" / "pretrain").exists()


def test_promote_validates_a_policy_that_it_is_given(tmp_path, elsewhere):
    given = elsewhere["pretrain"]
    result = rlpipe("promote", tiny_pipeline(tmp_path), "--from", given["policy"], "--json").json
    assert (result["candidate"], weights(result)) == ("pretrained", weights(given))


def test_pretrain_takes_a_dataset_from_any_store_or_a_log(tmp_path, elsewhere):
    file = tiny_pipeline(tmp_path, data={"path": "absent"})
    own = rlpipe("ingest", file, "--from", tmp_path / "log.hdf5", "--json").json["path"]
    for source in (own, tmp_path / "log.hdf5", elsewhere["ingest"]["path"]):
        result = rlpipe("pretrain", file, "--from", source, "--json").json
        assert weights(result) == weights(elsewhere["pretrain"])


def test_approval_promotes_the_last_estimate_although_newer_logs_have_come(tmp_path):
    validation = {"holdout": 0.3, "fqe": {"steps": 1000}}
    sections = {"data": {"path": "*.hdf5"}, "validation": validation, "gate": {"baseline": None}}
    file = tiny_pipeline(tmp_path, env=None, **sections)
    first = rlpipe("run", file, "--json").json
    assert (first["finetune"], first["validate"]["method"]) == (None, "fqe")
    assert first["promote"]["outcome"] == "awaiting_approval", first["promote"]["reason"]
    write_log(tmp_path / "newer.hdf5", episodes=3, seed=1)
    assert rlpipe("promote", file, "--require-promotion").status == 3
    approved = rlpipe("promote", file, "--approve", "--json").json
    assert weights(approved) == weights(first["pretrain"])
    assert "`env`" in rlpipe("finetune", file).err


@pytest.mark.parametrize("target", [target for group in COMMANDS.values() for target, _ in group])
def test_every_command_has_help_and_asks_for_its_argument(target):
    command = target.partition(":")[2].replace("_", "-")
    assert f"Usage: rlpipe {command}" in rlpipe(command, "--help").out
    assert rlpipe(command).status == 2


def test_the_logs_warnings_are_given_once_whether_or_not_it_is_read_again(tmp_path):
    file = tiny_pipeline(tmp_path, env={"max_episode_steps": 5}, finetune=None)
    for command in ("ingest", "ingest", "run"):
        assert " ".join(rlpipe(command, file).err.split()).count("cannot be compared") == 1


def test_force_makes_one_stage_or_all_again_with_the_same_result(tmp_path):
    file = tiny_pipeline(tmp_path, pretrain={"steps": 20}, finetune={"frames": 10})
    first = rlpipe("run", file, "--json").json
    weights = Path(first["pretrain"]["policy"]).read_bytes()
    again = rlpipe("pretrain", file, "--force", "--json").json
    assert (again["reused"], Path(again["policy"]).read_bytes()) == (False, weights)
    stages = ("ingest", "pretrain", "finetune", "validate")
    for options, reused in ([], True), (["--force", "--dry-run"], False), (["--force"], False):
        whole = rlpipe("run", file, *options, "--json").json
        assert [whole[stage]["reused"] for stage in stages] == [reused] * 4
    assert whole["promote"]["version"] == first["promote"]["version"]
