import json

import numpy as np
import onnxruntime
import pytest
from support.cli import rlpipe
from support.contest import Contest

from rlpipe.policy.policy import load_policy

OBSERVATIONS = np.linspace(-1, 1, 9, dtype=np.float32)[:, None]


@pytest.fixture
def contest(tmp_path):
    contest = Contest(tmp_path)
    for gain in (1, 4, 0.1):
        contest.judge(gain)
    return contest


def test_policies_lists_versions_and_verdicts(contest):
    rlpipe("hold", contest.file, "--reason", "[bold]audit[/bold]")
    listing = rlpipe("policies", contest.file, "--json").json
    assert (listing["champion"], listing["on_hold"]) == (2, True)
    assert [version["state"] for version in listing["versions"]] == ["replaced", "champion"]
    assert contest.policy(4).origin in listing["versions"][1]["lineage"]
    assert [entry["event"] for entry in listing["history"]][2:] == ["refused", "hold"]
    assert "Promotions are on hold: [bold]audit[/bold]." in rlpipe("policies", contest.file).out
    assert rlpipe("release", contest.file, "--json").json["on_hold"] is False


def test_rollback_restores_the_very_actions(contest):
    restored = rlpipe("rollback", contest.file, "--json").json
    assert restored["version"] == 1
    expected = load_policy(contest.policy(1).path)(OBSERVATIONS)
    np.testing.assert_array_equal(load_policy(restored["policy"])(OBSERVATIONS), expected)


@pytest.mark.parametrize(("options", "gain"), [((), 4), (("--version", 1), 1)])
def test_export_writes_the_chosen_version(contest, options, gain):
    out = contest.folder / "new folder" / "policy.onnx"
    assert rlpipe("export", contest.file, "--out", out, *options).status == 0
    (actions,) = onnxruntime.InferenceSession(out).run(["action"], {"observation": OBSERVATIONS})
    np.testing.assert_allclose(actions, np.tanh(gain * OBSERVATIONS), atol=1e-5)


def test_export_names_a_wrong_destination(contest):
    for out, message in ((contest.folder, "is a folder"), (contest.file / "x", "Cannot write")):
        outcome = rlpipe("export", contest.file, "--out", out)
        assert outcome.status == 2
        assert message in outcome.err


def test_commands_before_any_promotion(tmp_path):
    file = Contest(tmp_path).file
    assert rlpipe("policies", file, "--json").json["versions"] == []
    for command in ("rollback", "export"):
        outcome = rlpipe(command, file)
        assert outcome.status == 2
        assert "no champion yet" in outcome.err
    assert not (tmp_path / "runs").exists()


def test_a_candidate_is_exported_without_being_promoted(tmp_path):
    contest, out = Contest(tmp_path), tmp_path / "candidate.onnx"
    checkpoint = contest.policy(2).path
    answer = rlpipe("export", contest.file, "--from", checkpoint.parent, "--out", out, "--json")
    assert answer.json == {"path": str(out), "version": None}
    (actions,) = onnxruntime.InferenceSession(out).run(["action"], {"observation": OBSERVATIONS})
    np.testing.assert_allclose(actions, np.tanh(2 * OBSERVATIONS), atol=1e-5)
    assert contest.registry.read().history == []
    for wrong, message in (
        (("--from", checkpoint, "--version", 1), "either --from or --version"),
        (("--from", checkpoint, "--out", checkpoint), "the checkpoint itself"),
        (("--from", contest.file), "not an rlpipe checkpoint"),
    ):
        outcome = rlpipe("export", contest.file, *wrong)
        assert outcome.status == 2
        assert message in outcome.err


def test_a_rollback_to_the_baseline_leaves_no_champion(contest):
    answer = rlpipe("rollback", contest.file, "--to", "baseline", "--json").json
    assert (answer["version"], answer["policy"]) == (None, None)
    pointer = json.loads((contest.folder / "runs/follow/champion.json").read_text())
    assert pointer == {"format": 1, "name": "follow", "version": None, "files": {}, "checksums": {}}
    assert "the baseline is in charge" in rlpipe("policies", contest.file).out
    out = contest.folder / "policy.onnx"
    assert "rolled back to the baseline" in rlpipe("export", contest.file, "--out", out).err
    assert rlpipe("export", contest.file, "--out", out, "--version", 2).status == 0
    assert "version 2, which was rolled back" in contest.judge(4).reason
    assert rlpipe("rollback", contest.file, "--to", 2, "--json").json["version"] == 2


def test_policies_repairs_the_champion_or_fails(contest):
    pointer, champion = contest.folder / "runs/follow/champion.json", contest.registry.champion()
    whole = pointer.read_bytes(), champion.policy.read_bytes()
    pointer.unlink()
    champion.policy.write_bytes(whole[1][:-1] + bytes([whole[1][-1] ^ 1]))
    outcome = rlpipe("policies", contest.file)
    assert (pointer.read_bytes(), champion.policy.read_bytes()) == whole
    assert "written again" in outcome.err
    assert "restored from its origin" in outcome.err

    for file in (champion.policy, contest.policy(4).path):
        file.write_bytes(b"scratched")
    outcome = rlpipe("policies", contest.file)
    assert outcome.status == 1
    assert "cannot be rebuilt" in outcome.err
