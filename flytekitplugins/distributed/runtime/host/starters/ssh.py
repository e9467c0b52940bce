"""Sets up the ssh logins by which mpirun reaches other hosts. Keys are per job, and private keys are never sent."""

import asyncio
import os
import pwd
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ....clusters.network import bind
from ....errors import ClusterError
from ....limits import LIMITS
from ....placement import host_port
from ...protocol.messages import MpiAccess, MpiHost
from ...run_directory import RunDirectory
from ..commands import find_program
from .guarded_program import GuardedProgram
from .starter import HostContext

CLIENT_KEY = "client_key"
_ADVICE = 'framework="mpi" on several hosts needs the openssh-server and openssh-client packages in the image.'


def make_key(directory: RunDirectory, name: str) -> str:
    """Writes an ssh key pair to the run directory, and returns the public key."""
    path = directory.path / name
    keygen = [find_program("ssh-keygen", _ADVICE), "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(path)]
    made = subprocess.run(keygen, capture_output=True, text=True, timeout=LIMITS.program)
    if made.returncode:
        raise ClusterError(f"ssh-keygen failed: {made.stderr.strip()}")
    directory.write(name, path.read_text())
    return path.with_suffix(".pub").read_text().strip()


async def serve(
    host: HostContext, address: str, client_key: str, programs: Path, command: list[str]
) -> tuple[GuardedProgram, MpiAccess]:
    """Starts an sshd that admits only the holder of ``client_key``. Returns the sshd and the details for logging in."""
    directory, folder = host.directory, host.directory.path
    host_key = make_key(directory, "host_key")
    directory.write("authorized_keys", f"restrict {client_key}\n")
    if os.geteuid() == 0:
        with suppress(OSError):
            os.makedirs("/run/sshd", exist_ok=True)  # sshd needs this folder, and no init system has made it.
    # An ssh session starts with an empty environment, in which mpirun could not find its daemon.
    inherited = {"PATH": f"{programs}:{host.env.get('PATH') or os.defpath}"}
    inherited |= {name: host.env[name] for name in ("LD_LIBRARY_PATH", "OPAL_PREFIX", "TMPDIR") if host.env.get(name)}
    with bind([0], loopback=False, purpose="sshd") as reserved:
        port = reserved.getsockname()[1]
        settings = {
            "ListenAddress": host_port(address, port),
            "HostKey": _quoted(folder / "host_key"),
            "AuthorizedKeysFile": _quoted(folder / "authorized_keys"),
            "AuthenticationMethods": "publickey",
            # sshd's permission check would reject the private run directory, since its parent is world-writable.
            "StrictModes": "no",
            "PidFile": "none",
            "LogLevel": "ERROR",
            "SetEnv": " ".join(_quoted(f"{name}={value}") for name, value in inherited.items()),
        }
        directory.write("sshd_config", _as_text(settings))
        arguments = [find_program("sshd", _ADVICE), "-D", "-e", "-f", str(folder / "sshd_config")]
        sshd = await GuardedProgram.start(host, "sshd", arguments, host.env, is_shown=False)
        await _await_listening(sshd, address, port)
    return sshd, MpiAccess(command, pwd.getpwuid(os.geteuid()).pw_name, port, host_key)


def reach(directory: RunDirectory, hosts: Sequence[MpiHost]) -> tuple[list[str], str]:
    """Writes an ssh config for ``hosts``. Returns their aliases, and the ssh command that uses the config."""
    names = [f"host-{number}" for number in range(1, len(hosts) + 1)]
    folder = directory.path
    directory.write("known_hosts", "".join(f"{n} {h.access.host_key}\n" for n, h in zip(names, hosts, strict=True)))
    common = {
        "IdentityFile": _quoted(folder / CLIENT_KEY),
        "IdentitiesOnly": "yes",
        "UserKnownHostsFile": _quoted(folder / "known_hosts"),
        "StrictHostKeyChecking": "yes",
        "BatchMode": "yes",
        "ConnectTimeout": round(LIMITS.program),
    }
    blocks = [
        {
            "Host": name,
            "HostName": host.address,
            "Port": host.access.ssh_port,
            "User": host.access.user,
            "HostKeyAlias": name,
        }
        for name, host in zip(names, hosts, strict=True)
    ]
    directory.write("ssh_config", _as_text(common, *blocks))
    return names, f"{find_program('ssh', _ADVICE)} -F {folder / 'ssh_config'}"


async def _await_listening(sshd: GuardedProgram, address: str, port: int) -> None:
    deadline = time.monotonic() + LIMITS.program
    while time.monotonic() < deadline and sshd.is_running:
        with suppress(OSError):
            _, writer = await asyncio.open_connection(address, port)
            writer.close()
            return
        await asyncio.sleep(0.05)
    await sshd.end()
    raise ClusterError(f"sshd did not start on {host_port(address, port)}:\n{sshd.last_lines}")


def _as_text(*groups: Mapping[str, object]) -> str:
    return "".join(f"{name} {value}\n" for group in groups for name, value in group.items())


def _quoted(value: object) -> str:
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ") + '"'
