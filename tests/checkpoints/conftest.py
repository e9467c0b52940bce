import pytest

from flytekitplugins.distributed.storage.backends import Backends
from tests.checkpoints.jobs import FakeTime, Job
from tests.rigs.quick_ranks import use_quick_ranks


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    use_quick_ranks(monkeypatch)


@pytest.fixture
def time():
    return FakeTime()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root [a]"


@pytest.fixture
def job(root, tmp_path, time):
    """Makes a job on ``root``, or on the location given."""
    return lambda where=root, **options: Job(where, tmp_path, time=time, **options)


@pytest.fixture
def s3(blobstore):
    return Backends({"s3": {"endpoint_url": blobstore.local_url}})


@pytest.fixture
def bucket(blobstore, monkeypatch):
    """The store, for a local job. It is named by a variable that needs no new fork server, unlike flytekit's own."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", blobstore.local_url)
    return blobstore
