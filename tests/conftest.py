import gc
import os
import sys
from pathlib import Path

import pytest

from flytekitplugins.distributed.limits import LIMITS
from tests.rigs.startup import short_exit
from tests.rigs.startup.time_limits import follow_environment, variable

# Before anything can build a cloud's client: no metadata look-up, and no endpoint but loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
)
os.environ["FSSPEC_GS_ENDPOINT_URL"] = "http://127.0.0.1:9"
os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:9", GCE_METADATA_IP="127.0.0.1:9")
# MLflow and Flyte 2 would report their use and their errors.
os.environ.update(DO_NOT_TRACK="1", MLFLOW_DISABLE_TELEMETRY="true")
# The sitecustomize module in this folder makes the processes of the tests cheaper.
os.environ["PYTHONPATH"] = str(Path(__file__).with_name("rigs") / "startup")

pytest_plugins = [
    "tests.rigs.hosts",
    "tests.rigs.blobstore",
    "tests.rigs.clouds",
    "tests.rigs.pods",
    "tests.rigs.commands",
]


#: Each of these starts whole commands on the rig's hosts or under a launcher, which takes ten seconds or more.
SLOW_FIXTURES = {"backend", "cluster", "flyte2", "launch", "pyflyte_run"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports every test module. It looks for no garbage meanwhile, and keeps the rewritten modules."""
    gc.disable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", False)
        try:
            return (yield)
        finally:
            gc.freeze()  # Later collections, and the one at exit, then pass over the libraries.
            gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames) and not item.get_closest_marker("smoke"):
            item.add_marker(pytest.mark.slow)


follow_environment(LIMITS)


@pytest.fixture
def time_limits(monkeypatch):
    """``time_limits(standstill=0.5)`` sets limits of ``limits.py`` here and in every process that the test starts."""

    def set_limits(**seconds):
        for name, value in seconds.items():
            assert hasattr(LIMITS, name), f"There is no time limit {name!r}."
            monkeypatch.setenv(variable(name), str(value))

    return set_limits


@pytest.fixture
def short_exits(monkeypatch):
    """For tests that are not about how a process ends: those that they start skip the teardown of their libraries."""
    monkeypatch.setenv(short_exit.VARIABLE, "1")


def pytest_addoption(parser):
    group = parser.getgroup("cluster", "running tests/flyte1/backend on a real Flyte instead of the rig")
    for name in ("project", "domain", "image"):
        group.addoption(f"--flyte-{name}")
    group.addoption("--flyte2-config", help="Runs tests/flyte2/test_pods.py on the Flyte 2 that this file names.")
    group.addoption("--namespace", help="The namespace of the executions' pods. By default PROJECT-DOMAIN.")
    group.addoption("--pod-logs", help="A folder with a POD.log per pod, where the API server does not serve logs.")
