import pytest
from support.s3 import bucket, s3_server  # noqa: F401

from rlpipe.store.store import open_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    is_folder = request.param == "folder"
    return open_store(str(tmp_path / "store") if is_folder else request.getfixturevalue("bucket"))
