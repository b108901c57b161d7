"""The champion is compared as it would be served."""

from support.cli import rlpipe
from support.own_code import install
from support.toy import tiny_pipeline


def test_a_champion_runs_as_it_was_stored_when_the_factory_changes(tmp_path):
    file = tiny_pipeline(
        install(tmp_path),
        network={"factory": "own_code:network"},
        pretrain={"steps": 5, "eval_interval": 0},
        finetune=None,
        validation={"episodes": 4},
        gate={"baseline": None},
    )
    assert rlpipe("retrain", file, "--json").json["promote"]["promoted"]
    tick = rlpipe("retrain", file, "--set=network.factory=own_code:wider", "--json").json
    assert tick["validate"]["scores"].keys() == {"pretrained", "champion"}
