import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Before torch, Prefect or botocore is imported, here or in a child process.
os.environ.update(
    OMP_NUM_THREADS="1",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    AWS_EC2_METADATA_DISABLED="true",
)
gc.set_threshold(20_000)  # As the command line does. With torch loaded, a collection is slow.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RLPIPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """What is alive between two modules, mostly libraries, need not be looked through again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def public_logs():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public logs are not beside this checkout, in ../shared/data")
    return folder


@pytest.fixture
def kernel_or_skip():

    from rlpipe.training.compute.sparse_mlp import bfloat16_library, library

    def check(kernel):
        if kernel == "sparse" and library() is None:
            pytest.skip("the sparse kernel needs a C compiler")
        if kernel == "bfloat16" and bfloat16_library() is None:
            pytest.skip("this processor has no bfloat16 products")
        return kernel

    return check
