import os

# Before anything can build an AWS client: no metadata look-up, and no endpoint but loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
)

pytest_plugins = ["tests.rigs.hosts", "tests.rigs.blobstore", "tests.rigs.pods", "tests.rigs.commands"]


def pytest_addoption(parser):
    group = parser.getgroup("cluster", "running tests/flyte1/backend on a real Flyte instead of the rig")
    for name in ("project", "domain", "image"):
        group.addoption(f"--flyte-{name}")
    group.addoption("--namespace", help="The namespace of the executions' pods. By default PROJECT-DOMAIN.")
    group.addoption("--pod-logs", help="A folder with a POD.log per pod, where the API server does not serve logs.")
