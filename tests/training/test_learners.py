"""Several learners against one, as real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.toy import tiny_pipeline
from support.training import Toy, metric, same_weights
from support.warm import PYTHON, warm  # noqa: F401
from support.words import words_pipeline

import rlpipe
from rlpipe.errors import RlpipeError
from rlpipe.store.store import Store

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc"),
    pytest.mark.usefixtures("warm"),
]
SHORT = {"steps": 30, "batch_size": 33, "eval_interval": 0}  # 17 rows and 16
TWO = {"learners": 2, "checkpoint_seconds": 0}


def assert_close(first, second, atol=2e-5):
    torch.testing.assert_close(load_file(first), load_file(second), rtol=0, atol=atol)


def learners():
    table = subprocess.check_output(["ps", "-ww", "--ppid", str(os.getpid()), "-o", "pid=,args="])
    return [int(line.split()[0]) for line in table.splitlines() if b"operations.learner" in line]


def listening(pid):
    """The addresses of its listening sockets, as /proc spells them."""
    own = {os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir()}  # noqa: PTH115
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [line.split() for each in tables if each.exists() for line in each.open()]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own}


def test_two_on_loopback_match_one_on_the_same_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", PYTHON)
    sections, seen = {"pretrain": SHORT, "network": {"hidden": [64, 64]}}, []
    exact = {"precision": "float32"}  # Rounding would magnify the other order of the sums.
    one = Toy(tmp_path / "one", runtime=exact, **sections).pretrain()

    def look(task, done, total, note=""):
        seen.extend(map(listening, learners()))

    two = Toy(tmp_path / "two", look, runtime=TWO | exact, **sections).pretrain()
    assert_close(one.policy, two.policy)
    assert not same_weights(one.policy, two.policy)
    assert metric(two, "loss_critics") == pytest.approx(metric(one, "loss_critics"), rel=1e-4)
    assert set().union(*seen) == {"0100007F"}
    assert learners() == []


def test_a_killed_learner_ends_the_stage_and_the_next_run_resumes(tmp_path):
    killed = []

    def kill(task, done, total, note=""):
        if task == "finetune" and done == 45:
            killed.append(time.monotonic())
            os.kill(learners()[0], signal.SIGKILL)

    start = Toy(tmp_path, pretrain=SHORT).pretrain().checkpoint
    sections = {"pretrain": SHORT, "finetune": {"frames": 70}, "runtime": TWO}
    with pytest.raises(RlpipeError, match=r"Learner 1 died with status -9\. The checkpoint at"):
        Toy(tmp_path, kill, **sections).finetune(start)
    assert time.monotonic() - killed[0] < 60
    assert learners() == []
    resumed = Toy(tmp_path, **sections).finetune(start)
    assert resumed.resumed_from == 45
    unbroken = Toy(tmp_path, store="unbroken", **sections)
    shutil.copytree(
        tmp_path / "runs/_artifacts/pretrain", tmp_path / "unbroken/_artifacts/pretrain"
    )
    assert same_weights(resumed.policy, unbroken.finetune().policy)


def test_sft_and_grpo_match_too(tmp_path):
    plain = {
        "optimizers": {"actor": {"name": "SGD", "learning_rate": 0.3}}
    }  # Adam would magnify rounding near zero
    file = words_pipeline(tmp_path, pretrain=plain | {"steps": 20}, finetune=plain | {"frames": 64})
    one, two = (rlpipe.run(file, [f"runtime.learners={n}", f"store=runs{n}"]) for n in (1, 2))
    for stage in ("pretrain", "finetune"):
        assert_close(getattr(one, stage).policy, getattr(two, stage).policy)
    assert not same_weights(two.pretrain.policy, two.finetune.policy)


def test_the_secret_is_its_owners_and_a_learner_without_it_is_refused(tmp_path, monkeypatch):
    write, modes = Store.write, []

    def with_another_secret(store, key, content):
        if key.endswith("order.json"):
            modes.append((store.backend.folder / key).parent.stat().st_mode & 0o777)
            content = json.dumps(json.loads(content) | {"secret": "a guess"}).encode()
        write(store, key, content)

    monkeypatch.setattr(Store, "write", with_another_secret)
    with pytest.raises(RlpipeError, match="learner 1 does not know this stage's secret"):
        Toy(tmp_path, pretrain=SHORT, runtime=TWO).pretrain()
    assert (modes, list(tmp_path.glob("runs/_learners/*"))) == ([0o700], [])


def test_a_learner_that_cannot_start_says_why(tmp_path):
    (tmp_path / "picky.py").write_text(
        "import os, torch\n"
        "def make(role, inputs, outputs):\n"
        f"    assert os.getpid() == {os.getpid()}, 'no licence is left'\n"
        "    return torch.nn.Linear(inputs, outputs)\n"
    )
    with pytest.raises(RlpipeError, match=r"Learner 1 failed: .*no licence is left"):
        Toy(tmp_path, network={"factory": "picky:make"}, runtime=TWO).pretrain()


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and by nothing else."""
    names = [f"rlpipe{os.getpid()}{side}" for side in "ab"]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("network namespaces need iproute2 and root")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def test_one_run_spans_two_hosts_under_torchrun(tmp_path, hosts):
    online = {"algorithm": "iql", "frames": 20, "eval_interval": 0}
    file = tiny_pipeline(tmp_path, pretrain=SHORT, finetune=online, runtime={"learners": 2})
    ranks = [
        subprocess.Popen(
            [
                *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", f"--node-rank={rank}", "--master-addr=10.77.0.1"),
                *("-m", "rlpipe", "run", file, "--json"),
            ],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
            stdout=subprocess.PIPE,
        )
        for rank, host in enumerate(hosts)
    ]
    try:
        first, second = (each.communicate(timeout=600)[0] for each in ranks)
    finally:
        for each in ranks:
            each.terminate()
    assert ([each.returncode for each in ranks], second) == ([0, 0], b"")
    alone = rlpipe.run(file, ["runtime.learners=1", "store=alone"])
    for stage in ("pretrain", "finetune"):
        assert_close(json.loads(first)[stage]["policy"], getattr(alone, stage).policy, 1e-4)
    assert len(list(tmp_path.glob("runs/_runs/toy/*.json"))) == 1
