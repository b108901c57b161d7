"""Everything that needs a Prefect server, in one file so that they share one."""

# ruff: noqa: F811 - fixtures are imported by name
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import httpx
import pytest
from selenium.webdriver.common.by import By
from support import toy
from support.browser import browser  # noqa: F401
from support.cli import rlpipe, rlpipe_process
from support.lagging import lagging_pipeline
from support.manual import examples
from support.orchestra import (
    PATIENCE,
    Api,
    background,
    eventually,
    isolated,
    living,
    prefect_command,
)
from support.proxy import Cut, proxy
from support.relay import relay_pipeline
from support.s3 import bucket, s3_server  # noqa: F401
from support.service import UNSTABLE, Site, serve
from support.stalling import CHECKPOINT_SECONDS
from support.warm import warm  # noqa: F401
from support.words import words_pipeline

import rlpipe as api
from rlpipe.store.registry_records import Experiment

pytestmark = pytest.mark.usefixtures("warm")
CHECKOUT = Path(__file__).resolve().parents[2]
STAGES = ["ingest", "pretrain", "finetune", "validate", "promote"]
BRIEF = {
    "pretrain": {"steps": 10, "eval_interval": 5, "eval_episodes": 1},
    "finetune": {"frames": 20, "eval_interval": 0},
    "validation": {"episodes": 4},
    "gate": {"baseline": None},
}
ENDLESS = {
    "pretrain": {"steps": 900_000, "eval_interval": 0},
    "runtime": {"checkpoint_seconds": 3600, "compile": False},
}


def tiny_pipeline(folder, **sections):
    return toy.tiny_pipeline(folder, **BRIEF | sections)


def stops_whole(started, number):
    family = started.family()
    started.process.send_signal(number)
    assert started.process.wait(PATIENCE) == 0, started.log.read_text()
    assert len(family) >= 3
    eventually(lambda: not living().keys() & family, "its server and worker to end")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("up")


@pytest.fixture(scope="module")
def server(home, warm):
    """What `make up` starts. Ctrl-C has to stop all of it."""
    environment = isolated(home) | {
        "PREFECT_SERVER_API_PORT": "0",
        "PREFECT_SERVER_UI_ENABLED": "true",
        "PREFECT_SERVER_SERVICES_SCHEDULER_MIN_RUNS": "5",
        "PREFECT_SERVER_SERVICES_CANCELLATION_CLEANUP_LOOP_SECONDS": "15",
    }
    shutil.copy(CHECKOUT / "prefect.yaml", home)
    command = [sys.executable, "-m", "rlpipe.flows.up"]
    with background(command, environment, home / "up.log", cwd=home) as up:
        url = re.search(r"PREFECT_API_URL=(http://127\.0\.0\.1:\S+)", up.says("--watch"))[1]
        with httpx.Client(timeout=120, trust_env=False, headers={"Connection": "close"}) as client:
            yield Api(url, (home / "prefect/password").read_text(), client)
        stops_whole(up, signal.SIGINT)
    assert not (home / "prefect.toml").is_symlink()


def assert_private(url, folder, *logs):
    """Only who can open the server's folder can use it."""
    password = (folder / "password").read_text()
    for auth, status in (None, 401), (("rlpipe", ""), 401), (tuple(password.split(":")), 200):
        answer = httpx.post(f"{url}/flows/filter", auth=auth, trust_env=False, timeout=120)
        assert answer.status_code == status
    assert [each.stat().st_mode & 0o077 for each in (folder, folder / "password")] == [0, 0]
    commands = subprocess.check_output(["ps", "-A", "-ww", "-o", "args="], text=True)
    shown = [commands, *(log.read_text() for log in (folder / "server.log", *logs))]
    assert len(secret := password.partition(":")[2]) >= 32
    assert not any(secret in text for text in shown)


def champion(folder):
    (file,) = Path(folder).glob("**/versions/**/*.safetensors")
    return file.read_bytes()


def test_the_three_ways_in_give_the_same_weights(server, home, tmp_path):
    files = [tiny_pipeline(tmp_path / way, name="ways") for way in ("flow", "command", "python")]
    parameters = ["-p", f"pipeline={files[0]}", "-p", 'overrides=["seed=1"]']
    watch = ["--watch", "--watch-interval", "1", "--watch-timeout", str(PATIENCE)]
    command = prefect_command("deployment", "run", "offline-to-online/default", *parameters, *watch)
    told = isolated(tmp_path) | {"PREFECT_API_URL": server.url}  # and not the password
    watched = subprocess.run(command, env=told, cwd=home, capture_output=True, text=True)
    assert watched.returncode == 0, watched.stdout + watched.stderr
    assert "Completed" in watched.stdout
    assert rlpipe("run", files[1], "--set", "seed=1").status == 0
    api.run(files[2], ["seed=1"])
    assert len({champion(file.parent) for file in files}) == 1

    run = server.runs("offline-to-online/default", "COMPLETED")[-1]
    assert server.tasks(run, 5) == [(stage, "Completed") for stage in STAGES]
    assert (run["name"].split()[0], run["tags"]) == ("ways", ["pipeline:ways"])
    eventually(lambda: "pretrain: 10 of 10" in server.log(run), "progress in the log")
    (event,) = eventually(lambda: server.events("ways"), "an event")
    assert (event["event"], event["payload"]["version"]) == ("rlpipe.promoted", 1)
    artifacts = server.artifacts(run)
    assert artifacts.keys() >= {"ways-pretrain-curve", "ways-scores", "ways-report"}
    assert artifacts["ways-finetune-progress"]["data"] == 100


def test_from_python_any_override_is_taken_and_a_reused_stage_says_so(server, tmp_path):
    file = tiny_pipeline(tmp_path, name="Called_here")
    api.run(file, ["store=elsewhere"])
    code = (
        "from pathlib import Path\n"
        "from rlpipe.flows.pipeline import offline_to_online as flow\n"
        "state = flow(Path('pipeline.yaml'), ['store=elsewhere'], return_state=True)\n"
        "assert state.result().promote.promoted\n"
        "print(state.state_details.flow_run_id)"
    )
    options = {"env": server.environment(tmp_path / "home"), "cwd": tmp_path, "text": True}
    run = {"id": subprocess.check_output([sys.executable, "-c", code], **options).strip()}
    assert server.tasks(run, 5) == [(stage, "Reused") for stage in STAGES]
    assert any(re.fullmatch(r"called-here-\w{6}-report", key) for key in server.artifacts(run))


def test_a_users_own_flow_is_deployed_and_a_browser_finds_its_artifacts(server, browser, tmp_path):
    (example,) = (each for each in examples("docs/flows.md") if each.file)
    example.save(tmp_path)
    simulator = {"steps": 100, "members": 2, "judges": 2, "lags": 5}
    sections = BRIEF | {"finetune": BRIEF["finetune"] | {"eval_interval": 10, "eval_episodes": 1}}
    file = lagging_pipeline(tmp_path, name="own", env=None, simulator=simulator, **sections)
    export = (tmp_path / "log.csv").rename(tmp_path / "export.csv")
    command = prefect_command("--no-prompt", "deploy", "nightly.py:nightly", "--name", "plant")
    environment = server.environment(tmp_path / "home")
    subprocess.run([*command, "--pool", "rlpipe"], env=environment, cwd=tmp_path, check=True)
    parameters = {"pipeline": str(file), "export": str(export)}
    run = server.ended(server.start("nightly/plant", {"parameters": parameters}))
    assert run["state_type"] == "COMPLETED", server.log(run)
    names, states = zip(*server.tasks(run, 8), strict=True)
    assert [name.split("-")[0] for name in names] == [
        *("fetch", "ingest", "fit", "check", "pretrain", "finetune", "validate", "promote")
    ]
    assert (set(states), run["tags"]) == ({"Completed"}, ["pipeline:own"])
    (report,) = tmp_path.glob("runs/own/reports/run-*.html")
    plain = api.run(file, ["data.path=export.csv"])
    assert all(getattr(plain, stage).reused for stage in ("fit", *STAGES[1:]))

    found = partial(browser.find_elements, By.CSS_SELECTOR)

    def shown(selector, *texts):
        def find():
            page = found("body")[0].text
            return all(map(page.__contains__, texts)) and found(selector)

        return eventually(find, f"{selector} and {texts}")[0]

    pages, artifacts = server.url.replace("/api", "/v2/artifacts"), server.artifacts(run)
    assert artifacts["own-validate-progress"]["data"] == 100
    browser.get(pages)
    shown("[type=password]").send_keys(server.password, "\n")
    shown("a", "own-pretrain-progress", "own-model-errors", "own-finetune-curve", "own-report")
    browser.get(f"{pages}/artifact/{artifacts['own-finetune-curve']['id']}")
    picture = shown("img[src^=data]", run["name"], "pipeline:own")
    assert eventually(lambda: picture.get_property("naturalWidth"), "the curve") == 660
    browser.get(f"{pages}/artifact/{artifacts['own-report']['id']}")
    shown("h2", "Champion:", report.name)
    browser.get("about:blank")  # An open page keeps asking the server.
    assert json.loads(artifacts["own-model-errors"]["data"])[0]["1 ahead"]


def test_a_task_takes_options_and_a_dict_and_says_what_is_wrong(server, tmp_path):
    fault = {"fault": "raise", "fault_at": 3, "once": str(tmp_path / "happened")}
    tiny_pipeline(tmp_path, env={"kwargs": fault})
    (tmp_path / "own.py").write_text(
        "import prefect, pytest, rlpipe, yaml\n"
        "from rlpipe.flows import tasks\n"
        "@prefect.flow\n"
        "def own(pipeline):\n"
        "    dataset = tasks.ingest(pipeline, 'log.hdf5')\n"
        "    pretrain = tasks.pretrain.with_options(retries=1)\n"
        "    first, again = pretrain(pipeline, dataset), pretrain(pipeline, dataset)\n"
        "    assert (first.reused, again.reused, again.policy) == (False, True, first.policy)\n"
        "    with pytest.raises(rlpipe.InputError, match='one pretrained'):\n"
        "        tasks.validate(pipeline, dataset, first, again)\n"
        "own(yaml.safe_load(open('pipeline.yaml')) | {'data': None})"
    )
    environment = server.environment(tmp_path / "home")
    subprocess.run([sys.executable, "own.py"], env=environment, cwd=tmp_path, check=True)
    assert (tmp_path / "happened").exists()


def test_only_its_owner_can_use_the_server(server, home):
    assert_private(server.url, home / "prefect", home / "up.log")


def test_with_no_pipeline_the_demo_runs_into_a_lasting_store(server, home):
    brief = [
        "pretrain={steps: 5, eval_interval: 0}",
        "network.hidden=[8]",
        "finetune=null",
        "validation.episodes=2",
    ]
    run = server.start("offline-to-online/default", {"parameters": {"overrides": brief}})
    assert server.ended(run)["state_type"] == "COMPLETED", server.log(run)
    assert list(home.glob("data/rlpipe/demo/_artifacts/pretrain/*/policy.safetensors"))
    (event,) = eventually(lambda: server.events("pendulum"), "an event")
    assert event["event"] == "rlpipe.refused"


@pytest.mark.parametrize("pipeline", [relay_pipeline, words_pipeline])
def test_teams_and_language_models_go_through_the_same_flow(server, tmp_path, pipeline):
    brief = {"finetune": {"frames": 32}, "validation": {"episodes": 4}, "gate": {"baseline": None}}
    file = pipeline(tmp_path, **brief)
    run = server.start("offline-to-online/default", {"parameters": {"pipeline": str(file)}})
    assert server.ended(run)["state_type"] == "COMPLETED", server.log(run)
    assert list(tmp_path.glob("runs/**/versions/**/*.safetensors"))
    assert api.run(file).finetune.reused


def test_an_override_that_names_code_fails_the_run_and_is_an_event(server, tmp_path):
    overrides = ["env.factory=toy_line:write_log"]
    parameters = {"pipeline": str(tiny_pipeline(tmp_path)), "overrides": overrides}
    run = server.ended(server.start("offline-to-online/default", {"parameters": parameters}))
    assert run["state_type"] == "FAILED"
    (event,) = eventually(lambda: server.events("default"), "an event")
    assert event["event"] == "rlpipe.failed"
    assert "cannot set `env.factory`" in event["payload"]["reason"]
    assert not (tmp_path / "runs").exists()


def test_a_worse_champion_and_a_probes_end_are_events(server, tmp_path):
    site = Site.train(tmp_path)
    site.change(retrain={"min_new_transitions": 10**6}, data={"path": "heater.csv"})
    site.promote("first")
    serve(site, UNSTABLE)
    site.registry.start_experiment(
        probe := Experiment(number=1, kind="probe", against=1, reason="")
    )
    site.registry.end_experiment(probe, "Probe 1 has ended.", None)
    run = server.start("retrain/default", {"parameters": {"pipeline": str(site.file)}})
    assert server.ended(run)["state_type"] == "COMPLETED", server.log(run)
    eventually(lambda: len(server.events("heater")) == 2, "two events")
    ended, event = sorted(server.events("heater"), key=lambda each: each["event"])
    assert (ended["event"], ended["payload"]["number"]) == ("rlpipe.probe-ended", 1)
    assert (event["event"], event["payload"]["version"]) == ("rlpipe.service-worse", 1)
    assert "worse than the baseline" in event["payload"]["reason"]


def test_a_task_is_retried_after_a_passing_fault_and_missed_ticks_are_dropped(server, tmp_path):
    (schedule,) = server.deployment("retrain/default")["schedules"]
    assert not schedule["active"]
    fault = {"fault": "raise", "fault_at": 3, "once": str(tmp_path / "happened")}
    file = tiny_pipeline(tmp_path, env={"kwargs": fault}, retrain={"retry_seconds": 0})
    body = {"parameters": {"pipeline": str(file)}, "tags": ["auto-scheduled"]}
    past = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    # In a queue that no worker takes from, as if the worker had been away.
    server.call("POST", "/work_pools/rlpipe/queues", {"name": "away", "is_paused": True})
    late = {"type": "SCHEDULED", "state_details": {"scheduled_time": past}}
    missed = server.start("retrain/default", body | {"state": late, "work_queue_name": "away"})
    run = server.ended(server.start("retrain/default", body))
    assert run["state_type"] == "COMPLETED", server.log(run)
    assert (tmp_path / "happened").exists()
    assert server.ended(missed)["state_type"] == "CANCELLED"


def test_a_cancelled_run_leaves_a_checkpoint(server, tmp_path):
    file = tiny_pipeline(tmp_path, **ENDLESS)
    run = server.start("offline-to-online/default", {"parameters": {"pipeline": str(file)}})
    eventually(lambda: "of 900,000" in server.log(run), "training to start")
    server.call("POST", f"/flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING"}})
    assert server.ended(run)["state_type"] == "CANCELLED"
    assert [path for path in tmp_path.glob("runs/_work/pretrain/*/states/*") if path.is_file()]
    assert server.tasks(run, 2) == [("ingest", "Completed"), ("pretrain", "Cancelled")]


def test_a_run_that_is_cancelled_outside_training_shows_no_crash(server, tmp_path):
    sign = tmp_path / "waiting"
    env = {"factory": "support.stalling:Waiting", "kwargs": {"sign": str(sign)}}
    file = tiny_pipeline(
        tmp_path, env=env, pretrain={"steps": 1, "eval_interval": 0}, finetune=None
    )
    run = server.start("offline-to-online/default", {"parameters": {"pipeline": str(file)}})
    eventually(sign.exists, "validation to be midway")
    server.call("POST", f"/flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING"}})
    assert server.ended(run)["state_type"] == "CANCELLED"
    assert server.tasks(run, 3)[2:] == [("validate", "Cancelled")]


def test_a_tick_outlasts_its_slot_and_an_outage_of_the_server(server, tmp_path):
    sign, down = tmp_path / "waiting", threading.Event()
    env = {"factory": "support.stalling:Waiting", "kwargs": {"sign": str(sign)}}
    file = tiny_pipeline(tmp_path, name="outage", env=env)

    def unreliable(chunk):
        if down.is_set():
            raise Cut
        if b"/renew " in chunk:
            raise Cut(b"HTTP/1.1 410 Gone\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with proxy(server.url, unreliable) as url:
        variables = {"env": {"PREFECT_API_URL": url}}
        body = {"parameters": {"pipeline": str(file)}, "job_variables": variables}
        run = server.start("retrain/default", body)
        eventually(lambda: "slots are no longer reserved" in server.log(run), "the slot's loss")
        assert "Execution will continue" in server.log(run)
        eventually(sign.exists, "training to be midway")
        down.set()
        sign.unlink()
        eventually((tmp_path / "runs/outage/champion.json").exists, "a champion")
        down.clear()
        assert server.ended(run)["state_type"] == "COMPLETED", server.log(run)


def test_cancelling_a_sweep_stops_its_runs(server, tmp_path):
    file = tiny_pipeline(tmp_path, **ENDLESS)
    queue = server.call("GET", "/work_pools/rlpipe/queues/default")
    server.call("PATCH", f"/work_queues/{queue['id']}", {"concurrency_limit": 1})
    try:
        parent = server.start("sweep/default", {"parameters": {"pipeline": str(file), "seeds": 2}})
        own = {"flow_runs": {"tags": {"all_": [f"sweep-{parent['id']}"]}}}

        def runs():
            return server.call("POST", "/flow_runs/filter", own)

        eventually(lambda: any("of 900,000" in server.log(run) for run in runs()), "training")
        cancel = {"state": {"type": "CANCELLING"}}
        answer = server.call("POST", f"/flow_runs/{parent['id']}/set_state", cancel)
        assert answer["state"]["type"] == "CANCELLED"
        assert [server.ended(run)["state_type"] for run in runs()] == ["CANCELLED"] * 2
    finally:
        server.call("PATCH", f"/work_queues/{queue['id']}", {"concurrency_limit": None})
    assert {run["state"] for run in rlpipe("runs", file, "--json").json["runs"]} == {"stopped"}
    assert list(tmp_path.glob("runs/_work/pretrain/*/states/*"))


def test_deploy_pins_one_pipeline_and_leaves_a_paused_schedule_paused(server, tmp_path):
    file, environment = tiny_pipeline(tmp_path, name="pinned"), server.environment(tmp_path)
    command = ["deploy", file, "--pool", "rlpipe", "--timezone", "Europe/Paris", "--json", "--cron"]
    assert not rlpipe_process(*command, "0 3 29 2 *", env=environment).json["paused"]
    first = server.deployment("retrain/pinned")
    assert first["global_concurrency_limit"]["limit"] == 1
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        server.start("retrain/pinned", {"parameters": {"pipeline": str(tmp_path / "other.yaml")}})

    path = f"/deployments/{first['id']}/schedules/{first['schedules'][0]['id']}"
    server.call("PATCH", path, {"active": False})
    assert rlpipe_process(*command, "0 4 29 2 *", env=environment).json["paused"]
    (schedule,) = server.deployment("retrain/pinned")["schedules"]
    assert not schedule["active"]
    assert (schedule["schedule"]["cron"], schedule["schedule"]["timezone"]) == (
        "0 4 29 2 *",
        "Europe/Paris",
    )
    automations = server.call("POST", "/automations/filter", {})
    (guard,) = [each for each in automations if first["id"] in json.dumps(each["trigger"])]
    assert [action["type"] for action in guard["actions"]] == [
        "change-flow-run-state",
        "run-deployment",
    ]


@pytest.mark.parametrize(
    ("options", "unset", "said"),
    [
        (["--pool", "absent", "--every", "60"], None, "no work pool 'absent'"),
        (["--pool", "rlpipe", "--every", "60"], "PREFECT_API_AUTH_STRING", "refused the credent"),
        (["--pool", "rlpipe", "--every", "60"], "PREFECT_API_URL", "No Prefect server"),
        (["--pool", "rlpipe", "--cron", "nightly"], None, "minute hour day"),
    ],
)
def test_deploy_names_what_is_wrong(server, tmp_path, options, unset, said):
    environment = server.environment(tmp_path)
    environment.pop(unset, None)
    outcome = rlpipe_process("deploy", tiny_pipeline(tmp_path), *options, env=environment)
    assert (outcome.status, said in outcome.err) == (2, True), outcome.err


def test_serve_starts_a_server_of_its_own_and_stops_it(tmp_path):
    file = tiny_pipeline(tmp_path)
    command = [sys.executable, "-m", "rlpipe", "serve", file, "--every", "10", "--set", "store=own"]
    with background(command, isolated(tmp_path / "home"), tmp_path / "serve.log") as serve:
        url = re.search(r"PREFECT_API_URL=(\S+)", serve.says("is promoted to version 1"))[1]
        assert_private(url, *tmp_path.glob("home/prefect/servers/*"), serve.log)
        stops_whole(serve, signal.SIGTERM)
    assert champion(tmp_path / "own")


@contextmanager
def two_workers(server, pool, folder, **only_east):
    """They have only the bucket in common."""
    with server.worker(pool, folder / "west") as west:
        west.says("started!")
        with server.worker(pool, folder / "east", **only_east) as east:
            east.says("started!")
            yield east


def upload(s3, folder, url, name):
    """A pipeline in the bucket. Code is never fetched from there, so it names an installed task."""
    file = tiny_pipeline(
        folder,
        name=name,
        env={"factory": "support.stalling:Stalling"},
        data={"path": "logs/*.hdf5"},
        pretrain={"steps": 10, "eval_interval": 0},
        finetune={"frames": 65, "eval_interval": 0},
        runtime={"checkpoint_seconds": CHECKPOINT_SECONDS},
    )
    s3.files().put_file(str(file), f"{url}/pipeline.yaml")
    s3.files().put_file(str(folder / "log.hdf5"), f"{url}/logs/first.hdf5")
    return f"{url}/pipeline.yaml"


def test_a_schedule_trains_then_skips_then_retrains(server, s3_server, bucket, tmp_path):
    def tick(said, count=1):
        """The schedule's next ticks fall due now, and not in an hour."""
        eventually(lambda: len(server.runs("retrain/nightly", "SCHEDULED")) >= count, "a tick")
        due = server.runs("retrain/nightly", "SCHEDULED")[:count]
        now = {"type": "SCHEDULED", "state_details": {"scheduled_time": f"{datetime.now(UTC)}"}}
        for run in due:
            assert run["auto_scheduled"]
            server.call("POST", f"/flow_runs/{run['id']}/set_state", {"state": now, "force": True})
        assert {server.ended(run)["state_type"] for run in due} <= {"COMPLETED", "CANCELLED"}
        # A run's last lines may reach the server after its end does.
        eventually(lambda: any(said in server.log(run) for run in due), said)
        logs.append("\n".join(map(server.log, due)))
        return logs[-1]

    pipeline, files = upload(s3_server, tmp_path / "files", bucket, "nightly"), s3_server.files()
    options, logs = ["--pool", "night", "--every", "3600", "--json"], []
    with two_workers(server, "night", tmp_path):
        rlpipe_process("deploy", pipeline, *options, env=server.environment(tmp_path))
        assert tick("promoted to version 1", 2).count("pretrain: 10 of 10") == 1
        tick("no new data")
        newer = toy.write_log(tmp_path / "second.hdf5", episodes=4, seed=1)
        files.put_file(str(newer), f"{bucket}/logs/second.hdf5")
        assert "40 transitions are new" in tick("finetune: 65 of 65")
    eventually(lambda: len(server.events("nightly")) == 2, "a verdict for each training")
    written = [files.cat(key) for key in files.find(bucket) if key.endswith((".json", ".html"))]
    written += [log.encode() for log in logs]
    assert s3_server.environment["AWS_SECRET_ACCESS_KEY"].encode() not in b"".join(written)


def test_a_sweep_spreads_over_workers_and_outlives_one(server, s3_server, bucket, tmp_path):
    pipeline, files = upload(s3_server, tmp_path / "files", bucket, "toy"), s3_server.files()
    grid, stalled = "pretrain.algorithm=iql,td3_bc,bc", tmp_path / "stalled"
    shipped = server.deployment("sweep/default")
    copied = {key: shipped[key] for key in ("flow_id", "parameter_openapi_schema")}
    copied["entrypoint"] = "support.impatient.sweep"
    with two_workers(server, "day", tmp_path, STALL=str(stalled)) as east:
        server.call("POST", "/deployments/", copied | {"name": "day", "work_pool_name": "day"})
        parameters = {"pipeline": pipeline, "seeds": 1, "grid": [grid]}
        parent = server.start("sweep/day", {"parameters": parameters})
        eventually(stalled.exists, "a member to be midway on the east worker")
        east.kill()
        assert server.ended(parent)["state_type"] == "COMPLETED", server.log(parent)

        states = sorted(run["state_type"] for run in server.runs("sweep-member/day"))
        assert states == [*["COMPLETED"] * 3, "CRASHED"]
        manifests = files.cat(f"{bucket}/runs/_artifacts/finetune/*/manifest.json").values()
        assert sum(bool(json.loads(each)["summary"]["resumed_from"]) for each in manifests) == 1
        (spread,) = files.cat(f"{bucket}/runs/toy/sweeps/*.csv").values()
        local = ["--set", f"store={tmp_path / 'alone'}", "--jobs", "1", "--json"]
        alone = rlpipe("sweep", pipeline, "--seeds", "1", "--grid", grid, *local).json
        assert spread == Path(alone["csv"]).read_bytes()

        options = ["--seeds", "1", "--grid", "pretrain.algorithm=bc", "--pool", "day", "--json"]
        again = rlpipe_process("sweep", pipeline, *options, env=server.environment(tmp_path)).json
        assert again["members"] == [alone["members"][2] | {"reused": True}]
