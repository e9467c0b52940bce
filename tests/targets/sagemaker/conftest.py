"""One network, endpoint and connector serve all tests of a pytest process: the SDK takes seconds to import."""

import contextlib
from pathlib import Path

import pytest

from tests.rigs.blobstore import BlobStore
from tests.rigs.components import require_module
from tests.rigs.hosts import Network
from tests.rigs.templates import package

TASKS = Path(__file__).parent / "tasks" / "sagemaker_tasks.py"


@pytest.fixture(scope="session")
def shared_endpoint(tmp_path_factory):
    for module in ("sagemaker.core", "moto", "regex"):
        require_module(module)
    from tests.rigs.sagemaker import Endpoint

    with (
        contextlib.closing(Network(tmp_path_factory.mktemp("sagemaker"))) as network,
        contextlib.closing(BlobStore(network)) as store,
        contextlib.closing(Endpoint(network, store)) as endpoint,
    ):
        yield endpoint


@pytest.fixture(scope="session")
def defaults_file(tmp_path_factory):
    return tmp_path_factory.mktemp("defaults") / "config.yaml"


@pytest.fixture(scope="session")
def shared_connector(shared_endpoint, defaults_file):
    from tests.rigs.sagemaker_flyte import Connector

    env = {**_only(defaults_file), "PYTHONPROFILEIMPORTTIME": 1}
    with contextlib.closing(Connector(shared_endpoint, env)) as connector:
        yield connector


@pytest.fixture
def aws(shared_endpoint, defaults_file, monkeypatch):
    """The endpoint, with no job. This process's own AWS calls go there too."""
    defaults_file.write_text("")
    for name, value in {**shared_endpoint.local_env, **_only(defaults_file)}.items():
        monkeypatch.setenv(name, str(value))
    yield shared_endpoint
    shared_endpoint.reset()


@pytest.fixture
def connector(aws, shared_connector):
    return shared_connector


@pytest.fixture
def tasks():
    return package(TASKS)


@pytest.fixture
def attempt(connector, tasks):
    """Makes an attempt of a task in ``TASKS``. With ``command``, that runs in place of pyflyte-execute."""
    from tests.rigs.sagemaker_flyte import Attempt

    def make(task="pair", inputs=None, *, command=None, **options):
        made = Attempt(connector, tasks.template(task), inputs, **options)
        if command:
            made.template.container.args[:] = command
        return made

    return make


def _only(defaults_file):
    return dict.fromkeys(("SAGEMAKER_ADMIN_CONFIG_OVERRIDE", "SAGEMAKER_USER_CONFIG_OVERRIDE"), defaults_file)
