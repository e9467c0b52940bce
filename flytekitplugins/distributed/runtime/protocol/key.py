"""Derives the key with which a job's hosts authenticate each other.

The key comes from the job's name and id. Those are no secret on a shared cluster, but are enough to keep other jobs
from connecting by mistake. With ``framework="mpi"`` on several hosts, whoever has the key can run commands on the hosts
over ssh, so the key then also includes a random secret that only the job's hosts can read.
"""

import hashlib
import json
import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import ClusterError

SECRET_VARIABLE = "FLYTE_DISTRIBUTED_SECRET"
_FILE = "~/.flyte/distributed-secret"
ADVICE = (
    f'With framework="mpi" the hosts have to share a secret. If they do not share the folder of {_FILE}, copy that '
    f"file from host 0 to the others, or set {SECRET_VARIABLE} to one random text on all of them."
)


def secret_in_home() -> str:
    """Returns the secret from a private file in the user's home. The first host that needs the file creates it."""
    path = Path(_FILE).expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as new, suppress(FileExistsError):
                print(secrets.token_hex(32), file=new, flush=True)
                os.link(new.name, path)  # Unlike a rename, a link cannot replace a file that another host made first.
        status, secret = path.stat(), path.read_text().strip()
    except OSError as error:
        raise ClusterError(f"{path} could not be made or read: {error}. {ADVICE}") from error
    if status.st_mode & 0o077 or status.st_uid != os.geteuid() or not secret:
        raise ClusterError(
            f"{path} guards this job's ssh logins, but it is empty or other users can open it. Remove it, and a new "
            "one is made."
        )
    return secret


def shared_key(name: str, identity: object, find_secret: Callable[[], str] | None) -> bytes:
    secret = os.environ.get(SECRET_VARIABLE) or (find_secret and find_secret())
    return hashlib.sha256(json.dumps([name, identity, secret]).encode()).digest()
