import pytest

from tests.checkpoints.jobs import FakeTime, Job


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
    import s3fs

    return s3fs.S3FileSystem(endpoint_url=blobstore.local_url)
