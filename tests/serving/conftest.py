import threading
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient
from support.service import Site

from rlpipe.serving.host import build_app, listen, server_of
from rlpipe.serving.step_log import StepLog


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    return Site.train(tmp_path_factory.mktemp("trained"))


@pytest.fixture
def site(trained, tmp_path):
    return trained.copy(tmp_path / "site")


@pytest.fixture
def hosted(site):
    """`host` in this process. Its client's `follow()` stands for a poll of the store."""

    @contextmanager
    def start(token=None):
        follower = site.follower()
        follower.refresh()
        log = StepLog(site.settings)
        with log, TestClient(build_app(site.settings, follower, log, token)) as client:
            client.follow = follower.refresh
            yield client

    return start


@pytest.fixture
def served_here(site):
    """The real server in a thread. It yields its URL."""

    @contextmanager
    def start():
        (follower := site.follower()).refresh()
        with StepLog(site.settings) as log, listen("127.0.0.1", 0) as listener:
            server = server_of(build_app(site.settings, follower, log, None))
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                thread.join()

    return start
