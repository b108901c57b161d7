"""A real S3 server (SeaweedFS) on loopback. Import both fixtures: `s3_server` and `bucket`."""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

KEY, SECRET = "test-access-key", "test-secret-key"
READER_KEY = "test-reader-key"
LISTENERS = ("master", "volume", "filer", "s3")
RUNNING = pytest.StashKey()


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    process: subprocess.Popen

    @property
    def environment(self):
        """Everything that a client needs, and nothing of the developer's own account."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def files(self):
        """An fsspec file system, to put logs into a bucket or to look inside one."""
        from s3fs import S3FileSystem

        return S3FileSystem(
            endpoint_url=self.endpoint, key=KEY, secret=SECRET, use_listings_cache=False
        )


def find_weed():
    installed = Path(__file__).resolve().parents[2] / ".tools" / "seaweedfs" / "bin" / "weed"
    if weed := shutil.which(installed) or shutil.which("weed"):
        return weed
    message = "the S3 tests need SeaweedFS: run scripts/install-test-tools.sh"
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(message)
    pytest.skip(message)


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def identity(name, key, actions):
    credentials = [{"accessKey": key, "secretKey": SECRET}]
    return {"name": name, "credentials": credentials, "actions": actions}


@contextmanager
def running_s3(folder):
    identities = [
        identity("tests", KEY, ["Admin"]),
        identity("reader", READER_KEY, ["Read", "List"]),
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{listener}.{port}" for listener in LISTENERS for port in ("port", "port.grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(find_weed(), "-logtostderr=true", "server", "-dir=.", "-s3", "-s3.config=s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3.port.iceberg=0", "-s3.iam=false"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=100"),
        "-volume.minFreeSpace=10MiB",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (folder / "weed.log").open("wb") as log:
        process = subprocess.Popen(
            command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log
        )
    try:
        server = S3Server(f"http://127.0.0.1:{ports['s3.port']}", process)
        wait_until_writable(server, ports["s3.port"], folder / "weed.log")
        yield server
    finally:
        process.kill()
        process.wait()
        # Its gRPC sockets have no flag, and it leaves them behind.
        for port in ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink(missing_ok=True)


def wait_until_writable(server, port, log):
    deadline = time.monotonic() + 180
    while server.process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            server.files().makedirs("tests", exist_ok=True)
            # It takes one write at once and holds the next for 13 s, while its master warms up.
            for _ in range(2):
                server.files().pipe_file("tests/ready", b"ready")
            return
        except OSError:
            time.sleep(0.2)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@contextmanager
def only_this_account(environment):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def s3_server(pytestconfig, tmp_path_factory):
    """One server for all modules, since it is slow to start. The variables last for one module."""
    if RUNNING not in pytestconfig.stash:
        stack = ExitStack()
        pytestconfig.add_cleanup(stack.close)
        with only_this_account({"AWS_EC2_METADATA_DISABLED": "true"}):
            server = stack.enter_context(running_s3(tmp_path_factory.mktemp("s3")))
        pytestconfig.stash[RUNNING] = server
    with only_this_account(pytestconfig.stash[RUNNING].environment):
        yield pytestconfig.stash[RUNNING]


@pytest.fixture
def bucket(s3_server, tmp_path, monkeypatch):
    """An empty s3:// URL, with this process and its children set up to reach it."""
    monkeypatch.setenv("RLPIPE_CACHE", str(tmp_path / "cache"))
    return f"s3://tests/{uuid.uuid4().hex[:8]}"
