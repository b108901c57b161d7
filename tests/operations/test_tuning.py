"""A search tries many settings, and the gate sees one candidate."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from support.cli import rlpipe as command
from support.contest import Contest
from support.manual import examples
from support.toy import tiny_pipeline

import rlpipe
from rlpipe.validation.rollouts import Rollouts

BRIEF = {
    "pretrain": {"steps": 10, "eval_interval": 0},
    "finetune": {"frames": 10, "eval_interval": 0},
    "validation": {"episodes": 4},
}
STAGES = ["ingest", "pretrain", "finetune", "validate", "promote", "report"]


def test_the_manual_s_search_leaves_one_verdict(tmp_path, monkeypatch):
    file = tiny_pipeline(tmp_path, **BRIEF | {"finetune": None})
    monkeypatch.chdir(tmp_path)
    (example,), names = examples("docs/tuning.md", language="python"), {}
    exec(example.text, names)
    assert len({trial.value for trial in names["study"].trials}) == 4
    (entry,) = command("policies", file, "--json").json["history"]
    assert entry["reason"] == names["result"].promote.reason
    assert (names["result"].pretrain.reused, names["result"].validate.reused) == (True, False)


def test_a_run_stops_after_each_stage_and_a_later_one_goes_on(tmp_path):
    file = tiny_pipeline(tmp_path, **BRIEF)
    for done, until in enumerate(STAGES[:4], 1):
        planned = command("run", file, "--until", until, "--dry-run", "--json").json
        result = command("run", file, "--until", until, "--json").json
        assert [stage for stage in STAGES if result[stage]] == STAGES[:done]
        assert [stage for stage in STAGES if planned.get(stage)] == STAGES[:done]
        assert [stage for stage in STAGES[:done] if not result[stage]["reused"]] == [until]
    assert "selection round" in command("run", file, "--until", "validate").out
    assert not (tmp_path / "runs/toy").exists()
    assert command("promote", file, "--json").json["candidate_id"]


@pytest.mark.parametrize(
    ("until", "message"), [("test", "There is no stage 'test'"), ("finetune", "`finetune: null`")]
)
def test_a_stage_that_it_lacks_is_named_before_any_work(tmp_path, until, message):
    with pytest.raises(rlpipe.InputError, match=message):
        rlpipe.run(tiny_pipeline(tmp_path, finetune=None), until=until)
    assert not (tmp_path / "runs/_artifacts").exists()


@pytest.mark.parametrize("purpose", ["search", "sweep"])
def test_trials_share_their_cases_and_never_see_a_test_s(tmp_path, monkeypatch, purpose):
    contest, asked, score = Contest(tmp_path), set(), Rollouts.score

    def watched(self, policy, round_, *rest):
        asked.add(round_)
        return score(self, policy, round_, *rest)

    monkeypatch.setattr(Rollouts, "score", watched)
    first, second, reseeded = (
        contest.validate(*trial, purpose=purpose).evidence().test["pretrained"].values
        for trial in ([2], [2.001], [2, "seed=1"])
    )
    np.testing.assert_allclose(first, second, atol=0.01)
    assert not set(first) & set(reseeded)
    assert asked == {"selection"}


def test_a_dict_is_the_same_pipeline_as_its_file(tmp_path, monkeypatch):
    file = tiny_pipeline(tmp_path, **BRIEF)
    document = yaml.safe_load(file.read_text())
    document["data"]["path"] = Path("log.hdf5")
    document["pretrain"] |= {"steps": np.int64(10), "learning_rate": 1e-05}
    monkeypatch.chdir(tmp_path)
    assert not rlpipe.run(document, until="pretrain").pretrain.reused
    assert rlpipe.run(file, ["pretrain.learning_rate=0.00001"], until="pretrain").pretrain.reused
    with pytest.raises(rlpipe.InputError, match=r"(?s)gama.*gamma"):
        rlpipe.run(document | {"gama": 0.5})
    with pytest.raises(rlpipe.InputError, match="plain values"):
        rlpipe.run(document | {"env": {"factory": Contest}})
