"""Each logger against its real library, on local files."""

import json
import struct
from collections import defaultdict

import pytest
from support.cli import rlpipe
from support.quick import Quick
from support.toy import tiny_pipeline
from support.training import metric

from rlpipe.errors import EnvError, InputError


@pytest.fixture(autouse=True)
def private(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for run in (folder / "tensorboard" / "toy").iterdir():
        events = EventAccumulator(str(run)).Reload()
        names = events.Tags()["scalars"]
        yield run.name, None, {n: {e.step: e.value for e in events.Scalars(n)} for n in names}


def read_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow/mlflow.db")
    for run in client.search_runs([client.get_experiment_by_name("toy").experiment_id]):
        histories = {n: client.get_metric_history(run.info.run_id, n) for n in run.data.metrics}
        series = {name: {m.step: m.value for m in each} for name, each in histories.items()}
        yield run.info.run_name, {"FINISHED": False, "FAILED": True}[run.info.status], series


def read_wandb(folder):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        content, at, series, failed = file.read_bytes(), 7, defaultdict(dict), "never closed"
        assert len(content) < 32_768, "records are whole only within the log's first block"
        while at < len(content):
            _, length, _ = struct.unpack_from("<IHB", content, at)
            record, at = Record.FromString(content[at + 7 : at + 7 + length]), at + 7 + length
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            for name, value in row.items():
                series[name][row["step"]] = value
            failed = bool(record.exit.exit_code) if record.HasField("exit") else failed
        yield file.stem.removeprefix("run-"), failed, series


@pytest.mark.parametrize("read", [read_tensorboard, read_mlflow, read_wandb])
def test_stages_share_one_axis_and_a_failure_is_flushed_and_closed(tmp_path, read):
    library = read.__name__.removeprefix("read_")
    pytest.importorskip(library)
    kwargs = {"fault": "raise", "fault_at": 115}
    finetune = {"frames": 150, "eval_interval": 100, "updates_per_frame": 0.2}
    sections = {"env": {"kwargs": kwargs}, "finetune": finetune, "loggers": {library: {}}}
    sections["pretrain"] = {"steps": 200, "eval_interval": 100}
    toy = Quick(tmp_path, **sections)
    pretrained = toy.pretrain()
    with pytest.raises(EnvError):
        toy.finetune()

    runs = {name.split("-")[0]: rest for name, *rest in read(tmp_path / "tracking")}
    (first_failed, first), (second_failed, second) = runs["pretrain"], runs["finetune"]
    assert (first_failed, second_failed) in [(False, True), (None, None)]
    assert first["return"] == pytest.approx(dict(pretrained.curve))
    assert list(first["loss_actor"].values()) == pytest.approx(metric(pretrained, "loss_actor"))
    assert list(second["return"]) == [200, 300]
    assert list(second["loss_critics"]) == [300]
    assert Quick(tmp_path, **sections | {"loggers": {}}).pretrain().reused


def test_a_logger_that_cannot_start_is_named(tmp_path):
    pytest.importorskip("tensorboard")
    toy = Quick(tmp_path, loggers={"tensorboard": {"folder": "log.hdf5"}})
    with pytest.raises(InputError, match=r"loggers\.tensorboard cannot start"):
        toy.pretrain()


def test_a_logger_that_breaks_later_does_not_end_training(tmp_path, monkeypatch, caplog):
    pytest.importorskip("tensorboard")
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *_: 1 / 0)
    assert (
        Quick(tmp_path, pretrain={"steps": 200}, loggers={"tensorboard": {}}).pretrain().updates
        == 200
    )
    assert caplog.text.count("loggers.tensorboard failed") == 1


@pytest.mark.parametrize("deleted", [False, True])
def test_only_a_resumed_stage_repeats_a_wandb_id(tmp_path, monkeypatch, deleted):
    wandb = pytest.importorskip("wandb")
    init, ids = wandb.init, []

    def as_the_service_answers(**options):
        if deleted and options["id"] in ids:
            raise wandb.errors.CommError("run was previously created and deleted")
        ids.append(options["id"])
        return init(**options)

    monkeypatch.setattr(wandb, "init", as_the_service_answers)
    kwargs = {"fault": "raise", "fault_at": 15, "once": str(tmp_path / "happened")}
    sections = {
        "env": {"kwargs": kwargs},
        "pretrain": None,
        "finetune": {"frames": 20, "eval_interval": 0},
        "loggers": {"wandb": {}},
    }
    file = tiny_pipeline(tmp_path, **sections)
    assert [rlpipe("finetune", file).status for _ in range(2)] == [1, 0]
    assert rlpipe("finetune", file, "--set", "store=another").status == 0
    wandb.teardown()
    first, resumed, afresh = ids
    assert (resumed != first, afresh in (first, resumed)) == (deleted, False)
