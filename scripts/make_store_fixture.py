"""Write a tiny store that every later version has to open: python scripts/make_store_fixture.py

Each release whose formats changed adds one, named by its version. A released one is never replaced.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np

import rlpipe
from rlpipe.errors import EnvError

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from support.relay import random_rows, relay_pipeline  # noqa: E402
from support.toy import tiny_pipeline, write_log  # noqa: E402
from support.words import words_pipeline  # noqa: E402

OBSERVATIONS = [[990.0, 0.0], [997.5, 0.3], [1000.0, 0.5], [1004.0, 0.9], [1015.0, 1.0]]
VIEWS = [{"base": [100 + n, n], "rover": np.eye(3)[n].tolist()} for n in range(3)]
PROMPTS = ["red green", "blue red", "green black"]


def main() -> None:
    target = TESTS / "store" / "fixtures" / version("rlpipe")
    nameless = mock.patch("socket.gethostname", return_value="fixture")
    with tempfile.TemporaryDirectory() as name, nameless:
        folder = Path(name)
        write_log(folder / "log.hdf5", episodes=10)
        pipeline = tiny_pipeline(
            folder,
            network={"hidden": [8]},
            finetune={"frames": 20, "eval_interval": 0},
            validation={"episodes": 4},
            gate={"min_return": -100},
        )
        champion = rlpipe.load_policy(rlpipe.run(pipeline).promote.policy)
        with suppress(EnvError):  # leaves a failed run, and a checkpoint with frames
            faulty = ["env.kwargs={fault: raise, fault_at: 15}", "pretrain.eval_interval=0"]
            rlpipe.run(pipeline, overrides=[*faulty, "env.restarts=0"])
        shared = {"store": "../runs", "finetune": None}
        file = relay_pipeline(folder / "team", random_rows(20), pretrain={"steps": 100}, **shared)
        team = rlpipe.load_policy(rlpipe.run(file).promote.policy)
        file = words_pipeline(folder / "words", pretrain={"steps": 30}, **shared)
        model = rlpipe.load_policy(rlpipe.run(file).promote.policy)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(folder / "runs", target / "store", ignore=shutil.ignore_patterns("*.html"))
    actions = champion(np.array(OBSERVATIONS)).tolist()
    expected = {"observations": OBSERVATIONS, "actions": actions}
    expected["relay"] = [(view, team(view)) for view in VIEWS]
    expected["words"] = [(prompt, model(prompt)) for prompt in PROMPTS]
    (target / "expected.json").write_text(json.dumps(expected) + "\n")
    print(target)


if __name__ == "__main__":
    main()
