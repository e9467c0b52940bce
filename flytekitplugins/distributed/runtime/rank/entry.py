"""A rank: it takes its worker, does the work, and tells how that went before any of its sockets close."""

import faulthandler
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType

from ...clusters import network as interfaces
from ...diagnosis.exceptions import capture
from ...frameworks import FRAMEWORKS
from ...frameworks.pytorch import has_process_group
from ...placement import Placement
from ..coordinator import assignment
from ..job import Work, Worker
from ..protocol import handshake
from ..protocol.messages import Done, Failed
from ..run_directory import RankSetup, RunDirectory
from . import exiting
from .client import Ended, RankClient

#: Makes faulthandler write the stacks of a rank whose interpreter is held by native code. SIGUSR1 and SIGUSR2 belong
#: to users and schedulers.
STACK_SIGNAL: int = getattr(signal, "SIGRTMAX", None) or signal.Signals["SIGINFO"]

_seated = False
_ports_used: set[int] = set()


def inside_rank() -> bool:
    return _seated


def main(directory: RunDirectory, rank: int, world_size: int, attempt: int) -> None:
    """The whole life of a rank that a supervisor has forked."""
    spec = directory.read_spec()
    os.environ.update(spec.env)
    os.chdir(spec.cwd)
    sys.path[:], sys.argv[:] = spec.path, spec.argv
    importlib.invalidate_caches()
    _send_output_to_console(directory, rank)
    trace = os.open(directory.trace(rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    faulthandler.enable(trace)
    faulthandler.register(STACK_SIGNAL, trace)
    _reseed()
    error = run(directory, spec, lambda: pickle.loads(directory.work.read_bytes()), rank, world_size, attempt)
    if error is None:
        exiting.shut_down()


def run(
    directory: RunDirectory,
    spec: RankSetup,
    load_work: Callable[[], Work],
    rank: int,
    world_size: int,
    attempt: int,
    on_leaving_work: Callable[[], object] = lambda: None,
) -> BaseException | None:
    """Do the work and wait for the job's end. Returns what was raised, which is ``Ended`` if the job failed."""
    global _seated
    pid, client = os.getpid(), RankClient(directory.agent, rank, attempt)
    with ExitStack() as stack:
        stack.callback(client.close)
        try:
            _seated = True
            stack.enter_context(_hearing_sigterm(client))
            for module in spec.preload:
                importlib.import_module(module)
            port = spec.port if rank == 0 and not has_process_group() else 0
            # An earlier task's store keeps its port for as long as anything, such as a model, refers to its group.
            ports = [port, 0] if port in _ports_used else [port]
            reserved = stack.enter_context(handshake.bind(ports, loopback=spec.loopback, purpose="the process group"))
            _ports_used.add(port)
            seats = client.await_assignment(reserved.getsockname()[1], world_size)
            place, addresses, folder = assignment.read(seats, rank, spec.placement)
            place = replace(place, restart_count=place.restart_count + attempt)
            _export(place, addresses[rank][0], spec)
            framework = FRAMEWORKS[spec.framework](place, addresses, in_place=spec.in_place)
            framework.start(reserved)
            reserved.close()
            if spec.in_place and world_size == 1:
                stack.callback(framework.finish)  # The calling process goes on even after a failure.
            stack.enter_context(_hearing_sigterm(client))  # JAX has put its own handler in the way.
            result = load_work()(Worker(place, client, Path(folder)))
            exiting.flush_output()
            on_leaving_work()
            client.finish(Done(result))
        except BaseException as error:
            if os.getpid() != pid:  # The work forked, and the child has run out of it.
                os._exit(capture(error).exit_code if getattr(error, "code", 1) else 0)
            if spec.in_place and isinstance(error, KeyboardInterrupt):
                raise
            exiting.flush_output()
            on_leaving_work()
            if not isinstance(error, Ended):
                with suppress(Ended):
                    client.finish(Failed(capture(error)))
            return error
        finally:
            _seated = False
        if not spec.in_place:
            exiting.join_threads()  # They may still need the process group.
        framework.finish()
    return None


def _export(place: Placement, address: str, spec: RankSetup) -> None:
    os.environ.update(assignment.variables(place, spec.max_restarts))
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    # gloo would take whatever the hostname resolves to, which may be nothing, or loopback on a cluster.
    if interface := interfaces.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    for name, value in {**defaults, **interfaces.defaults(place, os.environ)}.items():
        os.environ.setdefault(name, value)


def _keep_going(number: int, frame: FrameType | None) -> None:
    """SIGTERM does not end a rank: it has the grace period to save."""


@contextmanager
def _hearing_sigterm(client: RankClient) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, before if callable(before) else _keep_going)
    wakeup = signal.set_wakeup_fd(client.wakeup_fd, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


# A pool or a DataLoader ends its workers with SIGTERM, which must end them and must not stop the job. It is held back
# over a fork, since it may come before the child has let go of the rank's handler.
def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _seated else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _leave_seat_in_child() -> None:
    if _seated:
        with suppress(ValueError):
            signal.set_wakeup_fd(-1)
            if signal.getsignal(signal.SIGTERM) is _keep_going:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _after_fork()


_forking = threading.local()
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_leave_seat_in_child)


def _send_output_to_console(directory: RunDirectory, rank: int) -> None:
    pipes = [os.pipe(), os.pipe()]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as console:
        console.connect(directory.console)
        socket.send_fds(console, [str(rank).encode()], [read for read, _ in pipes])
    for target, (read, write) in enumerate(pipes, start=1):
        os.dup2(write, target)
        os.close(read)
        os.close(write)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    # The old objects may believe that they write to a file in which they can seek.
    sys.stdout, sys.stderr = (
        open(target, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for target in (1, 2)
    )


def _reseed() -> None:
    # Python's own generator reseeds itself after a fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
