"""The serving process in docs/onnx.md, run as it stands there."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.contest import Contest

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
WITHOUT = "import sys; sys.modules.update(rlpipe=None, torch=None)\n"
ONNX = "export.onnx=true"


def test_the_documented_server_follows_promotions_and_rollbacks(tmp_path):
    contest, folder = Contest(tmp_path), tmp_path / "runs" / "follow"
    contest.judge(0.5)
    contest.judge(1)
    assert contest.judge(1, ONNX).reused  # Turning the setting on exports the present champion.
    script = WITHOUT + re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, folder], **pipes) as server:

        def assert_serves(version, gain):
            print([0.25], file=server.stdin, flush=True)
            action = pytest.approx([np.tanh(gain * 0.25)], abs=1e-5)
            assert json.loads(server.stdout.readline()) == {"version": version, "action": action}

        assert_serves(2, gain=1)
        print("[NaN]", file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline()) == {"version": 2, "action": None}
        contest.judge(4, ONNX)
        next(folder.glob("versions/3-*/policy.onnx")).write_bytes(b"scratched")
        assert_serves(2, gain=1)
        contest.judge(4, ONNX)  # Any later run mends the file.
        assert_serves(3, gain=4)
        contest.run(ONNX).registry.rollback(to=1)
        assert_serves(1, gain=0.5)
        contest.run(ONNX).registry.rollback(to="baseline")
        print([0.25], file=server.stdin, flush=True)
        assert json.loads(server.stdout.readline()) == {"version": None, "action": None}
