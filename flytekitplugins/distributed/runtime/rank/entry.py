"""Runs one rank: it gets its assignment, does the work, and reports the outcome before any of its sockets close."""

import atexit
import ctypes
import faulthandler
import importlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import frameworks
from ...clusters import network
from ...diagnosis.exceptions import capture, of_breakpoint, of_shrunk_run
from ...diagnosis.faults import Fault, Kind
from ...errors import DamagedCheckpoint
from ...frameworks.devices import GpuShare, share_of
from ...frameworks.framework import Framework
from ...placement import Placement, RankPlace
from ..protocol.framing import BlockingChannel, Closed
from ..protocol.messages import Assignment, Done, Failed, RankConnected
from ..run_directory import RunDirectory
from ..spec import RankSetup, log_dir_of
from . import stdio
from .client import Ended, RankClient
from .stop_signal import surviving_sigterm
from .worker import Work, Worker

#: The signal that makes faulthandler dump the stack of a rank that is blocked in native code. SIGUSR1 and SIGUSR2 are
#: left to users and schedulers.
STACK_SIGNAL: int = getattr(signal, "SIGRTMAX", None) or signal.Signals["SIGINFO"]

_ports_used: set[int] = set()


def run_forked(directory: RunDirectory, number: int, world_size: int, restart: int) -> None:
    """Runs a rank in a process that a supervisor has forked. After the work, Python exits as in any program."""
    try:
        channel = _connect(directory, number, restart)
        setup, work = pickle.loads(channel.receive_bytes()), channel.receive_bytes()
        stdio.send_to_console(directory.console, number, is_buffered=not setup.work_ends_at_exit)
    except (Closed, ConnectionError, FileNotFoundError):
        os._exit(1)  # The round ended while this rank was starting.
    _imitate_task_process(setup)
    trace = os.open(directory.trace(number), os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
    faulthandler.enable(trace)
    # Dump only the signalled thread's stack, since reading the frames of a running thread can crash the process.
    faulthandler.register(STACK_SIGNAL, trace, all_threads=False)
    rank, pid = _ForkedRank(channel, directory, setup, number, world_size, restart), os.getpid()

    # Registered first, so that it runs after the user's threads and exit handlers, which may need the process group.
    @atexit.register
    def leave() -> None:
        if os.getpid() == pid:
            if reports_at_exit:
                rank.report()
            rank.close()

    reports_at_exit = False
    reports_at_exit = rank.work(lambda: pickle.loads(work)) and setup.work_ends_at_exit
    if not reports_at_exit and rank.report():
        sys.exit(1)


def run_in_place(
    directory: RunDirectory, setup: RankSetup, work: Work, number: int, world_size: int, on_return: Callable[[], None]
) -> BaseException | None:
    """Runs a rank in the calling process. Returns the exception that it raised, which is ``Ended`` if a peer failed."""
    try:
        rank = _InPlaceRank(_connect(directory, number, 0), directory, setup, number, world_size, 0)
    except Closed:  # The job has already failed.
        return None
    try:
        rank.work(lambda: work)
        if isinstance(rank.error, KeyboardInterrupt):
            raise rank.error
        on_return()
        return rank.report()
    finally:
        rank.close()


class Rank:
    """Runs one rank for one round. Call :meth:`work`, :meth:`report` and :meth:`close` once each, in that order."""

    def __init__(
        self,
        channel: BlockingChannel,
        directory: RunDirectory,
        setup: RankSetup,
        number: int,
        world_size: int,
        restart: int,
    ) -> None:
        self._error_file = directory.error_file(number)
        self._recorder = frameworks.FRAMEWORKS[setup.framework].recorder(number, world_size)
        self._client, self._setup = RankClient(channel, self._recorder), setup
        self._number, self._world_size, self._restart = number, world_size, restart
        self._framework: Framework | None = None
        self._last_steps: list[Callable[[], object]] = []
        self._result: Any = None
        self.error: BaseException | None = None
        self._has_succeeded = False
        self._cleanup = ExitStack()
        self._cleanup.callback(self._client.close)

    def work(self, load_work: Callable[[], Work]) -> bool:
        """Joins the other ranks and runs the work. Returns whether the work finished without an exception.

        The work is loaded only after joining, since loading it may import the user's module.
        """
        pid = os.getpid()
        try:
            worker = self._join()
            self._result = load_work()(worker)
        except BaseException as error:
            # The user's code has forked, and this is the child, which must not report as the rank.
            if os.getpid() != pid:
                os._exit(capture(error).exit_code if getattr(error, "code", 1) else 0)
            self.error = error
        return self.error is None

    def report(self) -> BaseException | None:
        """Sends the result or the error, and waits for the job's end. Returns an exception unless the job succeeded."""
        stdio.flush_output()
        if self.error is None:
            try:
                for step in self._last_steps:
                    step()
                self._send_result()
            except (Ended, Exception) as error:  # Sending can raise too, for example if the result is too large.
                self.error = error
        if self.error is not None and not isinstance(self.error, Ended):
            fault = self._describe(self.error)
            record = self._recorder.read(has_failed=True) if fault.kind is Kind.COLLECTIVE else None
            with suppress(Ended):
                self._client.finish(Failed(fault, record))
        self._has_succeeded = self.error is None
        return self.error

    def close(self) -> None:
        with self._cleanup:
            if self._framework is None:
                return
            # After a failure, destroying the process group could block on a dead peer. A single rank has no peer, and
            # its process may run further tasks, so it always cleans up.
            if self._has_succeeded or self._world_size == 1:
                self._leave_group(self._framework)
            else:
                self._framework.abandon()

    def _send_result(self) -> None:
        self._client.finish(Done(self._result))

    def _leave_group(self, framework: Framework) -> None:
        framework.finish(is_exiting=True)

    def _describe(self, error: BaseException) -> Fault:
        fault = of_shrunk_run(capture(error), self._setup.shrinking)
        return of_breakpoint(fault) if type(error).__name__ == "BdbQuit" and not self._has_terminal() else fault

    def _has_terminal(self) -> bool:
        return False

    def _join(self) -> Worker:
        """Waits for the other ranks, sets the rank's environment variables, and initialises the framework."""
        setup, client, kind = self._setup, self._client, frameworks.FRAMEWORKS[self._setup.framework]
        self._cleanup.enter_context(surviving_sigterm(client.wakeup_fd))
        for module in setup.preload:
            importlib.import_module(module)
        port = setup.port if self._number == 0 and not frameworks.is_connected() else 0
        # An earlier task's TCP store keeps its port while anything, such as a model, refers to its process group. So if
        # this process has used the port before, fall back to any free port.
        ports = [port, 0] if port in _ports_used else [port]
        with network.bind(ports, loopback=setup.loopback, purpose="the process group") as reserved:
            _ports_used.add(port)
            assignment = client.await_assignment(reserved.getsockname()[1], self._world_size)
            place, addresses, folder = _read_assignment(assignment, self._number, self._restart, setup.placement)
            export(place, setup, addresses[self._number][0], self._error_file)
            gpus = share_of(self._number, assignment.gpus) if assignment.gpus else GpuShare()
            self._framework = kind(place, addresses, gpus)
            self._framework.start(reserved)
            if kind.binds_late() and reserved.fileno() != -1 and sys.platform == "linux":
                # Keep the port bound. Linux then gives it to nobody else as a free port, yet the framework can listen.
                self._cleanup.enter_context(reserved.dup())
        # Set the SIGTERM handler again, since a framework may have replaced it, as JAX does.
        self._cleanup.enter_context(surviving_sigterm(client.wakeup_fd))
        log_dir = log_dir_of(folder, setup.logs)
        return Worker(place, assignment.run, client, folder, log_dir, gpus, setup.is_elastic, self._last_steps)


class _ForkedRank(Rank):
    """A rank in a process that a supervisor has forked. A restart replaces the process."""

    def close(self) -> None:
        super().close()
        if self.error:
            # The exception's traceback keeps the user's files open, and Python may exit without flushing them.
            stdio.flush_open_files()
            _skip_native_destructors()

    def _send_result(self) -> None:
        # A script that returns after a stop signal must exit at once, or its peers stay blocked in their collective.
        self._client.finish(Done(self._result), leaves_if_stopped=self._setup.work_ends_at_exit)

    def _describe(self, error: BaseException) -> Fault:
        needs_restart = isinstance(error, DamagedCheckpoint) and error.needs_restart
        return replace(super()._describe(error), needs_restart=needs_restart)


class _InPlaceRank(Rank):
    """A rank that runs in the calling task process, which continues after the work."""

    def _leave_group(self, framework: Framework) -> None:
        if not self._setup.work_ends_at_exit:  # A script's threads and exit handlers may still need the group.
            framework.finish(is_exiting=False)

    def _has_terminal(self) -> bool:
        return self._world_size == 1


def _connect(directory: RunDirectory, number: int, restart: int) -> BlockingChannel:
    channel = BlockingChannel.connect(directory.agent)
    channel.send(RankConnected(restart, number))
    return channel


def _imitate_task_process(setup: RankSetup) -> None:
    """Gives a forked rank the task process's environment, working directory, ``sys.path`` and ``sys.argv``.

    The rank has inherited the state of the fork server, which may have been started for an earlier call. Its random
    generators are reseeded too.
    """
    os.environ.update(setup.env)
    os.chdir(setup.cwd)
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    importlib.invalidate_caches()
    # Python's `random` reseeds itself after a fork, but NumPy and the frameworks do not.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    frameworks.reseed()


def _read_assignment(
    assignment: Assignment, rank: int, restart: int, found: Placement
) -> tuple[RankPlace, list[tuple[str, int]], Path]:
    """Returns the rank's place in the job, every rank's address and port, and the folder shared on its host."""
    hosts, ranks = assignment.hosts, assignment.ranks
    node = ranks[rank][0]
    neighbours = [number for number, (host, _) in enumerate(ranks) if host == node]
    addresses = [(hosts[host][1], port) for host, port in ranks]
    place = RankPlace(
        platform=found.platform,
        network_interface_name=found.network_interface_name,
        current_host=hosts[node][0],
        hosts=tuple(name for name, _, _ in hosts),
        node_rank=node,
        nnodes=len(hosts),
        rank=rank,
        world_size=len(ranks),
        local_rank=neighbours.index(rank),
        local_world_size=len(neighbours),
        master_addr=(found.role == "rank" and found.master_addr) or addresses[0][0],
        master_port=addresses[0][1],
        restart_count=found.restart_count + restart,
    )
    return place, addresses, Path(hosts[node][2])


def export(place: RankPlace, setup: RankSetup, address: str, error_file: Path) -> None:
    """Sets the rank's environment variables, such as RANK. ``address`` is where its peers reach this rank."""
    os.environ.update(_launcher_variables(place, setup))
    # Give these two variables defaults, as torchrun does for its workers.
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCHELASTIC_ERROR_FILE": str(error_file)}
    # By default gloo uses the address that the host name resolves to, which on a cluster may be none, or loopback.
    if interface := network.interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
        # On AWS Batch, NCCL would pick the link-local interface ecs-eth0, so name the right one. On other platforms
        # NCCL_SOCKET_IFNAME stays unset, since it would override the site's nccl.conf.
        if place.platform == "aws_batch" and not network.is_loopback(address):
            defaults["NCCL_SOCKET_IFNAME"] = interface
    for name, value in {**defaults, **network.defaults(setup.placement, os.environ)}.items():
        if not network.is_set(os.environ, name):
            os.environ[name] = value


def _launcher_variables(place: RankPlace, setup: RankSetup) -> dict[str, str]:
    """Returns the variables that torchrun sets, and three more that Lightning, DeepSpeed and Flyte 2 read."""
    values = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_world_size,
        "GROUP_RANK": place.node_rank,
        "GROUP_WORLD_SIZE": place.nnodes,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.world_size,
        "MASTER_ADDR": place.master_addr,
        "MASTER_PORT": place.master_port,
        "TORCHELASTIC_RESTART_COUNT": place.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": setup.max_restarts,
        "TORCHELASTIC_RUN_ID": setup.placement.job_id or "none",
        # Rank 0 serves a new store after every restart, because gloo fails on keys that earlier ranks left behind.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "NODE_RANK": place.node_rank,
        "NNODES": place.nnodes,
        "LOCAL_SIZE": place.local_world_size,
    }
    return {name: str(value) for name, value in values.items()}


def _skip_native_destructors() -> None:
    """Makes the process exit right after Python's shutdown. torch's destructors are slow, and may wait for a peer."""
    stdio.flush_output()
    libc = ctypes.CDLL(None)
    # C exit handlers run in reverse order of registration, so _exit() ends the process before the earlier ones run.
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
