from pathlib import Path

import pytest
from support.toy import tiny_pipeline

import rlpipe
from rlpipe.policy.export import to_onnx
from rlpipe.policy.exported import ExportedPolicy

SHORT = {
    "pretrain": {"steps": 20, "eval_interval": 0},
    "finetune": None,
    "gate": {"baseline": None},
}


def zeroed(content):
    """In the weights, where neither format's own parser can tell."""
    middle = len(content) // 2
    assert any(content[middle : middle + 64])
    return content[:middle] + bytes(64) + content[middle + 64 :]


def test_a_damaged_champion_or_stage_s_policy_or_export_is_an_error(tmp_path):
    result = rlpipe.run(tiny_pipeline(tmp_path, network={"hidden": [128, 128]}, **SHORT))
    export = to_onnx(Path(result.promote.policy))
    assert ExportedPolicy(export).signature.action_high == (100, 2)
    with pytest.raises(rlpipe.InputError, match="does not match its checksum"):
        ExportedPolicy(zeroed(export))
    for file in map(Path, (result.promote.policy, result.pretrain.policy)):
        file.chmod(0o644)
        file.write_bytes(zeroed(file.read_bytes()))
        for load in (rlpipe.load_policy, rlpipe.load_controller):
            with pytest.raises(rlpipe.InputError, match=r"damaged.*checksum"):
                load(file)
