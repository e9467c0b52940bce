"""One process of a launcher's job, which runs several ``pyflyte run`` commands in turn and so imports only once."""

import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

from flytekit.clis.sdk_in_container import pyflyte

from flytekitplugins.distributed.clusters import amlk8s

amlk8s.INIT_ENV = Path(sys.argv[1]).with_name("init.env")
for step in json.loads(Path(sys.argv[1]).read_text()):
    sys.modules.pop("tasks", None)  # It reads its shape as it loads.
    variables = {**step["env"], **step["env_on"].get(socket.gethostname(), {})}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        try:
            pyflyte.main(step["arguments"])
        except SystemExit as ending:
            code = ending.code
        Path(os.environ["RECORDS"], f"exit.{os.urandom(8).hex()}").write_text(json.dumps(code))
sys.exit(code)
