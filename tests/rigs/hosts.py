"""A private network of named hosts on one machine, made of Linux namespaces.

The network is a PID namespace whose first process waits on a pipe from pytest. When that pipe closes, however pytest
ends, the kernel removes every process, interface and mount. Nothing in it has a route to the outside.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.rigs.components import PATH, missing, require_program
from tests.rigs.processes import DEADLINE, Process, wait_until

#: The network's own address, where services listen.
GATEWAY = "192.0.2.1"

# Real root needs no user namespace, and sshd's privilege separation fails in one.
_IS_ROOT = os.geteuid() == 0
_UNSHARE = [
    *("unshare", *([] if _IS_ROOT else ["--user", "--map-root-user"])),
    *("--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"),
]

_PIDFD_GETFD = 438

_NETWORK_SETUP = f"""
ip link set lo up
# A bridge with no hardware address of its own takes its lowest port's. A new host could then change it, and the other
# hosts would not reach the gateway until they had forgotten the old one.
ip link add bridge0 address 02:00:00:00:00:00 type bridge
ip address add {GATEWAY}/24 dev bridge0
ip link set bridge0 up
for name in hosts nsswitch.conf resolv.conf; do
    if [ -e /etc/$name ]; then mount --bind $name /etc/$name; fi
done
# /opt keeps its contents, where Python may live, and gains a mount point.
mkdir -p opt/ml
for entry in /opt/*; do
    if [ -d "$entry" ] && [ "$entry" != /opt/ml ]; then mkdir ".$entry"; mount --rbind "$entry" ".$entry"; fi
done
mount --rbind opt /opt
echo ready
# With SIGCHLD ignored, the kernel reaps orphans.
exec env --ignore-signal=CHLD cat
"""

_HOST_SETUP = """
printf %s "$1" | "$PYTHON" -ISc 'import socket; socket.sethostname(input())'
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir /run/tmp /run/home
mount --bind tmp /run/tmp
mount --bind home /run/home
mount --bind ml /opt/ml
ip link set lo up
ip link add eth0 type veth peer name "$3" netns 1
ip address add "$2/24" dev eth0
ip link set eth0 up
ip route add default via "$4"
# So that /sys/class/net lists this host's interfaces. Some sandboxes forbid it.
mount -t sysfs sysfs /sys || true
echo ready
exec sleep infinity
"""

_SEND_SOCKET = """
import socket, sys
made = socket.socket()
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [made.fileno()])
"""


class _Place:
    """Namespaces that commands can be started in."""

    def __init__(self, name, root):
        self.name = name
        self.root = root
        self.started = []
        self._holder = None
        self._env = {}

    def start(self, command, *, env=None, cwd=None, pid1=False):
        """Start a command. ``env`` adds to pytest's own; a value of None removes the variable.

        With ``pid1`` it is the first process of a PID namespace, as in a container: signals without a handler do not
        reach it, and the kernel kills whatever it leaves behind.
        """
        merged = {**os.environ, "PATH": PATH, **self._env, **(env or {})}
        process = Process(
            [*self._enter(), "env", "--chdir", os.path.abspath(cwd or self.root)],
            command,
            env={key: str(value) for key, value in merged.items() if value is not None},
            log=self.root / f"{self.name}.{len(self.started)}.log",
            pid1=pid1,
        )
        self.started.append(process)
        return process

    def run(self, command, **options):
        """Run a command that must succeed, and return its output."""
        process = self.start(command, **options)
        assert process.wait() == 0, process.output
        return process.output

    def socket(self):
        """A new TCP socket that belongs here, for pytest to bind or connect."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [*self._enter(), sys.executable, "-ISc", _SEND_SOCKET, str(theirs.fileno())]
            subprocess.run(command, pass_fds=[theirs.fileno()], check=True)
            _, [descriptor], _, _ = socket.recv_fds(ours, 1, 1)
        os.set_inheritable(descriptor, False)
        return socket.socket(fileno=descriptor)

    def listen(self, port=0):
        """A listening socket here, for pytest to serve or just to hold."""
        listener = self.socket()
        listener.bind(("0.0.0.0", port))
        listener.listen(128)
        return listener

    def _enter(self):
        user = [] if _IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", "--no-fork", f"--target={self._holder}", *user, "--net", "--mount", "--pid", "--uts"]


class Host(_Place):
    """One machine, with its own eth0, hostname, /run, /dev/shm, /opt/ml, $TMPDIR and $HOME.

    pytest finds the last three at ``opt_ml``, ``tmp`` and ``home``. Every other path is shared.
    """

    def __init__(self, network, name, hostname, number):
        super().__init__(name, network.root / f"host{number}")
        self.address = f"{GATEWAY.rpartition('.')[0]}.{number}"
        self.opt_ml, self.tmp, self.home = (self.root / folder for folder in ("ml", "tmp", "home"))
        for folder in (self.opt_ml, self.tmp, self.home):
            folder.mkdir(parents=True)
        self._network = network
        self._client = f"veth{number}"
        self._env = {"TMPDIR": "/run/tmp", "HOME": "/run/home", "HOSTNAME": hostname}
        setup = ["sh", "-ec", _HOST_SETUP, "setup", hostname, self.address, self._client, GATEWAY]
        holder = network.start(
            ["unshare", "--net", "--mount", "--uts", *setup], env={"PYTHON": sys.executable}, cwd=self.root
        )
        holder.wait_for("^ready$")
        self._holder = holder.pid
        self.reconnect()

    def publish(self):
        """Make the name resolve, on every host."""
        self._network.resolve(self.name, self.address)

    def unpublish(self):
        self._network.resolve(self.name, None)

    def cut(self):
        """Drop all traffic to and from this host, with no reset and no error."""
        self._network.run(["ip", "link", "set", self._client, "nomaster"])

    def reconnect(self):
        self._network.run(["ip", "link", "set", self._client, "master", "bridge0", "up"])

    def reset_connections(self, port):
        """Ends this host's TCP connections to or from a port with a reset, as a firewall may. Returns their number."""
        count = 0
        for process in self.processes():
            with contextlib.suppress(OSError):
                for descriptor in os.listdir(f"/proc/{process.pid}/fd"):
                    with contextlib.suppress(OSError):
                        if os.readlink(f"/proc/{process.pid}/fd/{descriptor}").startswith("socket:"):
                            count += _disconnect(process.pid, int(descriptor), port)
        return count

    def processes(self):
        """Everything that lives on this host, however it was started, as psutil processes."""
        here = os.readlink(f"/proc/{self._holder}/ns/uts")
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{process.pid}/ns/uts") == here and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        own = {self._holder}.union(*(process.scaffolding for process in self.started))
        return [process for process in found if process.pid not in own]

    def signal_all(self, number=signal.SIGKILL):
        """SIGKILL is a machine that dies, SIGSTOP one that freezes."""
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def survivors(self, timeout=20):
        """The command lines of the processes that are still there after a while to leave."""
        try:
            wait_until(lambda: not self.processes(), "the host to be empty", timeout)
        except TimeoutError:
            return [process.as_dict(["cmdline"])["cmdline"] for process in self.processes()]
        return []


class Network(_Place):
    """Commands and sockets of the network itself are at ``GATEWAY``, which every host reaches."""

    def __init__(self, root):
        for program in ("unshare", "nsenter", "ip"):
            require_program(program)
        if reason := _why_no_namespaces():
            missing(f"Linux namespaces are not available: {reason}")
        super().__init__("network", Path(root))
        self.hosts = []
        #: Called first, to stop whatever would start new processes as the old ones end.
        self.on_close = []
        self._names = {}
        self._numbers = itertools.count(2)
        (self.root / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (self.root / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (self.root / "hosts").touch()
        self.resolve("localhost", "127.0.0.1")
        self._unshare = subprocess.Popen(
            [*_UNSHARE, "--uts", "sh", "-ec", _NETWORK_SETUP],
            cwd=self.root,
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._unshare.stdout.readline() == b"ready\n", "The network could not be set up; see stderr."
        self._holder = psutil.Process(self._unshare.pid).children()[0].pid

    def add(self, name, *, hostname=None, resolvable=True):
        """A new host. A ``hostname`` that differs from the name does not resolve."""
        host = Host(self, name, hostname or name, next(self._numbers))
        self.hosts.append(host)
        if resolvable:
            host.publish()
        return host

    def resolve(self, name, address):
        """Give a name an address, or with None take it away."""
        self._names[name] = address
        lines = "".join(f"{address} {name}\n" for name, address in dict(self._names).items() if address)
        # In place, because the file is bind-mounted, and never truncated, so that no look-up finds it empty.
        with open(self.root / "hosts", "r+") as hosts:
            hosts.write(lines.ljust(4000, "\n"))

    def close(self):
        for callback in self.on_close:
            callback()
        self._unshare.communicate(timeout=DEADLINE)
        for place in (self, *self.hosts):
            for process in place.started:
                code = process.wait()
                # pytest shows this when the test has failed.
                if process.output not in ("", "ready\n"):
                    print(f"----- {process.log.stem}, exit code {code} -----\n{process.output}")


def _disconnect(pid, descriptor, port):
    """Borrows another process's socket and connects it to no address, which makes the kernel send a reset."""
    libc, process = ctypes.CDLL(None, use_errno=True), os.pidfd_open(pid)
    borrowed = libc.syscall(_PIDFD_GETFD, process, descriptor, 0)
    os.close(process)
    if borrowed < 0:
        raise OSError(ctypes.get_errno(), "pidfd_getfd")
    with socket.socket(fileno=borrowed) as connection:
        is_tcp = connection.family != socket.AF_UNIX and connection.type == socket.SOCK_STREAM
        is_meant = is_tcp and port in (connection.getsockname()[1], connection.getpeername()[1])
        return is_meant and libc.connect(borrowed, bytes(32), 32) == 0


def require_sshd():
    for program in ("sshd", "ssh"):
        require_program(program)
    if not _IS_ROOT:
        missing("sshd runs on the rig's hosts only as real root")


@functools.cache
def _why_no_namespaces():
    command = [*_UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    probe = subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True)
    return (probe.stderr.strip() or f"exit code {probe.returncode}") if probe.returncode else None


@pytest.fixture
def network(tmp_path_factory):
    with contextlib.closing(Network(tmp_path_factory.mktemp("network"))) as made:
        yield made
