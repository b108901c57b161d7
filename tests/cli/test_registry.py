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
    (actions,) = onnxruntime.InferenceSession(out).run(None, {"observation": OBSERVATIONS})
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
