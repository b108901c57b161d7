"""The built package works away from the checkout."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def test_the_wheel_runs_the_sample_and_carries_the_flows(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = tmp_path / "source"
    for folder in ("rlpipe", "flows"):
        shutil.copytree(CHECKOUT / folder, source / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / file, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source)
    shutil.rmtree(source)

    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, program = tmp_path / "venv/bin/python", tmp_path / "venv/bin/rlpipe"
    (wheel,) = tmp_path.glob("dist/*.whl")
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    # It borrows the dependencies. A folder named in a .pth file does not bring its own .pth files
    # along, so the checkout's editable install stays out of sight.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(str(distribution("torch").locate_file("")))

    run(program, "init", "demo")
    brief = ["pretrain.steps=20", "finetune.frames=20", "validation.episodes=5"]
    brief += ["pretrain.eval_interval=0", "finetune.eval_interval=0"]
    options = [part for override in brief for part in ("--set", override)]
    result = json.loads(run(program, "run", "demo/pipeline.yaml", "--json", *options))
    assert Path(result["report"]).is_file()
    find = "import importlib.util as u; print(u.find_spec('rlpipe.flows.pipeline').origin)"
    assert Path(run(python, "-c", find).strip()).is_relative_to(packages)
