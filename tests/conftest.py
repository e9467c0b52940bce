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
