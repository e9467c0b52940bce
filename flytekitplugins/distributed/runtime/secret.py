"""The secret from which a job's key is made, if the key guards more than the job's own traffic.

With ``framework="mpi"`` on several hosts, whoever has the key can have ssh run a command on them. The task's name and
the job's id are no secret on a shared cluster, so such a job needs a random value that only its hosts can read.
"""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from ..errors import ClusterError

SECRET_VARIABLE = "FLYTE_DISTRIBUTED_SECRET"
_FILE = "~/.flyte/distributed-secret"
ADVICE = (
    f'With framework="mpi" the hosts have to share a secret. If they do not share the folder of {_FILE}, copy that '
    f"file from host 0 to the others, or set {SECRET_VARIABLE} to one random text on all of them."
)


def secret_in_home() -> str:
    """Returns the content of a file that only this user can open. The first host to need it makes it."""
    path = Path(_FILE).expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
                print(secrets.token_hex(32), file=new, flush=True)
                os.link(new.name, path)  # Unlike a rename, this cannot replace the file of a host that was quicker.
        status, secret = path.stat(), path.read_text().strip()
    except OSError as error:
        raise ClusterError(f"{path} could not be made or read: {error}. {ADVICE}") from error
    if status.st_mode & 0o077 or status.st_uid != os.geteuid() or not secret:
        raise ClusterError(
            f"{path} guards this job's ssh logins, but it is empty or other users can open it. Remove it, and a new "
            "one is made."
        )
    return secret
