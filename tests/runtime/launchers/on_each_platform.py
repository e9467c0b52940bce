"""One rank of a real mpirun, which trains under plain MPI and then with the variables of each platform in turn."""

import os
import socket
from pathlib import Path
from unittest import mock

from tasks import record, train

from flytekitplugins.distributed.clusters import amlk8s

FIRST = socket.gethostbyname("first")
PLATFORMS = [
    {},
    {"AZUREML_RUN_ID": "run", "AZ_BATCH_MASTER_NODE": f"{FIRST}:6000"},
    {
        "PHILLY_CONTAINER_IP": socket.gethostbyname(socket.gethostname()),
        "PHILLY_CONTAINER_PORT_RANGE_START": "9000" if socket.gethostname() == "first" else "9500",
    },
    {"AMLK8S_NUM_WORKER": "2"},
]

amlk8s.INIT_ENV = Path(os.environ["RECORDS"], "init.env")
for variables in PLATFORMS:
    with mock.patch.dict(os.environ, variables):
        record("result", value=train())
