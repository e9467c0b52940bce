"""Reads torch's flight recorder, which keeps a rank's last 2,000 collectives, through torch's private API.

From torch 2.8 on there is one recorder for gloo and one for NCCL. If they are off, if torch is older or has changed the
API, or if the process has captured a CUDA graph, there is no record, and hangs are diagnosed from the stacks alone.
"""

import linecache
import math
import pickle
import re
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from ..collectives import Arrivals, Collective, CollectiveRecord, GroupRecord, Recorder
from .graphs import GRAPHS

_Entry = Mapping[str, Any]
#: A stack frame, as (file, line). Lists of frames have the innermost first.
_Frame = tuple[str, int]

#: The device type of each backend that has a recorder.
_BACKENDS = {"gloo": "cpu", "nccl": "cuda"}
#: How many collectives a snapshot includes on each side of the oldest unfinished collective.
_AROUND = 8
_MOST_ARRIVALS = 256
_PACKAGE = str(Path(__file__).parents[2])
_LIBRARIES = (_PACKAGE, "<", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
#: Matches the collectives that NCCL records under several variant names. Ranks that call different variants of one
#: collective are not treated as mismatched.
_FAMILY = re.compile("allreduce|allgather|reducescatter|alltoall")
#: The collectives that need tensors of the same size on all ranks.
_OF_ONE_SIZE = ("allreduce", "broadcast", "reduce")


class FlightRecorder(Recorder):
    """Reads a rank's collectives from torch's flight recorder. A failed read returns nothing and never raises.

    Construct it on the thread that runs the user's function.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self._place, self._worker = (rank, world_size), threading.current_thread()
        #: Whether torch's rank and world size equal the job's. The user's code may have made a smaller world.
        self._has_jobs_ranks = False

    def counters(self) -> list[tuple[int, int]] | None:
        with self._noting_failure():
            if self._is_jobs_world():
                states = (each for backend in _BACKENDS for each in _dump(backend).get("pg_status", {}).values())
                return [(each["last_enqueued_collective"], each["last_completed_collective"]) for each in states]
        return None

    def may_have_open(self) -> bool:
        # gloo's two threads can finish out of order, so the counters may differ even when no collective is running.
        return any(begun != ended for begun, ended in self.counters() or ())

    def read(self, *, has_failed: bool = False) -> CollectiveRecord | None:
        with self._noting_failure():
            # Background threads are looked for before the flight recorder is read. In the other order, a thread could
            # start a collective and exit in between, and neither the thread nor its collective would be seen.
            has_users_thread = self._has_users_thread()
            # Stack frames are read only if torch's compiler is already imported. Reading them imports it, which would
            # take seconds and race with the user's own imports.
            has_compiler = "_inductor" in vars(sys.modules["torch"])
            dumps = [_entries(backend, with_frames=has_compiler) for backend in _BACKENDS]
            if GRAPHS.has_captured:
                return None
            last = max((entries[-1] for entries in dumps if entries), key=_entered_at, default=None)
            found = dict(pair for each in zip(_BACKENDS, dumps, strict=True) for pair in _by_group(*each))
            groups = {
                name: self._group_record(entries, last if has_failed else None)
                for name, entries in found.items()
                if not _has_been_replaced(*name.split(":", 1))
            }
            has_forgotten = any(entries[0]["record_id"] > 0 for entries in dumps if entries)
            is_complete = not has_forgotten and len(groups) == len(found)
            return CollectiveRecord(groups, is_complete, has_users_thread)
        return None

    def arrivals(self) -> Arrivals:
        with self._noting_failure():
            return {
                name: [(each["collective_seq_id"], _entered_at(each)) for each in entries]
                for backend in _BACKENDS
                if self._is_jobs_world()
                for name, entries in _by_group(backend, _entries(backend)[-_MOST_ARRIVALS:])
            }
        return {}

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Without a process group of several ranks, there is nothing that the record could have shown.
            if self._has_jobs_ranks and self._place[1] > 1:
                self.problem = (
                    f"The record of collectives of torch {sys.modules['torch'].__version__} cannot be read "
                    f"({type(error).__name__}: {error}), so only hang_timeout can end a deadlock in a collective."
                )

    def _is_jobs_world(self) -> bool:
        # The recorder is not touched until a process group exists, because it reads its settings at its first use.
        distributed = sys.modules.get("torch.distributed")
        with suppress(ValueError):  # The user's code may destroy the group at any moment.
            if distributed and distributed.is_initialized():
                self._has_jobs_ranks = (distributed.get_rank(), distributed.get_world_size()) == self._place
        return self._has_jobs_ranks

    def _group_record(self, entries: Sequence[_Entry], failed: _Entry | None) -> GroupRecord:
        name, description = entries[-1]["process_group"]
        is_default = description == "default_pg"
        members = None if is_default else _members(name)
        can_be_open = self._is_jobs_world() and members != []
        is_open = [can_be_open and (not each["retired"] or each is failed) for each in entries]
        middle = is_open.index(True) if any(is_open) else len(entries)
        shown = range(max(0, middle - _AROUND), min(len(entries), middle + _AROUND))
        label = name if description in ("", "undefined") else repr(description)
        return GroupRecord(
            title="the default group" if is_default else f"group {label}",
            members=members if any(is_open) else [],
            last_number=entries[-1]["collective_seq_id"],
            collectives=[self._collective(entries[index], is_open[index]) for index in shown],
        )

    def _collective(self, entry: _Entry, is_open: bool) -> Collective:
        backend, _, operation = entry["profiling_name"].split(" ")[0].partition(":")
        count = sum(map(math.prod, entry["input_sizes"]))
        size = f"{count:,} x {entry['input_dtypes'][0]}" if entry["input_dtypes"] else ""
        family = found[0] if (found := _FAMILY.search(operation.replace("_", ""))) else operation.lstrip("_")
        is_workers = is_open and not self._is_in_background(entry)
        called = [(each["filename"], each["line"]) for each in entry["frames"]] if "frames" in entry else None
        now = self._workers_frames() if is_workers and not entry["retired"] else []
        return Collective(
            number=entry["collective_seq_id"],
            operation=operation,
            size=size,
            signature="" if "coalesced" in operation else f"{family} {size if family in _OF_ONE_SIZE else ''}",
            # If the line of the call is unknown, the line at which the rank is waiting is used.
            line=_users_line(called or now),
            is_open=is_open,
            is_awaited=is_workers and (entry["retired"] or _is_waiting(called, now)),
            holds_device=is_workers and backend == "nccl",
        )

    def _has_users_thread(self) -> bool:
        """Returns whether a background thread may still call a collective, in which case a deadlock cannot be proved.

        Threads that libraries keep for progress bars and queues do not count.
        """
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread is not self._worker and (innermost := frames.get(thread.ident or 0)):
                stack = [frame for frame, _ in traceback.walk_stack(innermost)]
                if isinstance(thread, threading.Timer) or any(map(_may_call_a_collective, stack)):
                    return True
        return False

    def _workers_frames(self) -> list[_Frame]:
        walked = traceback.walk_stack(sys._current_frames()[self._worker.ident or 0])
        return [(frame.f_code.co_filename, line) for frame, line in walked]

    def _is_in_background(self, entry: _Entry) -> bool:
        """Returns whether a collective was called by a Python thread other than that of the user's function.

        On a GPU, DDP's collectives come from autograd's native thread. The function waits for those, so they count as
        its own.
        """
        threads = [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]
        if "thread_id" in entry:
            return entry["thread_id"] in {str(each.ident) for each in threads if each is not self._worker}
        # Older torch records no thread id. A call from a background thread then shows by threading.py in its stack.
        frames = entry.get("frames")
        return frames is None or any(each["filename"].endswith("/threading.py") for each in frames)


def _dump(backend: str, *, with_entries: bool = False, with_frames: bool = False) -> Any:
    """Returns the flight recorder's dump for one backend. Raises if torch is not imported or is too old.

    Unpickling the dump is safe, since this process's own torch has made it.
    """
    torch = sys.modules["torch"]
    readers = torch._C._distributed_c10d
    if backend == "gloo":
        return pickle.loads(readers._dump_fr_trace(with_entries, with_frames, False))
    if not (torch.cuda.is_initialized() and hasattr(readers, "_dump_nccl_trace")):
        return {}
    if not with_entries:
        return pickle.loads(readers._dump_nccl_trace(False, False, False))
    # A new thread's current device is GPU 0, where a first CUDA call would allocate hundreds of megabytes.
    used = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
    with GRAPHS.lock, torch.cuda.device(used[-1] if used else -1):
        return {} if GRAPHS.has_captured else pickle.loads(readers._dump_nccl_trace(True, with_frames, False))


def _entries(backend: str, *, with_frames: bool = False) -> list[_Entry]:
    return list(_dump(backend, with_entries=True, with_frames=with_frames).get("entries", ()))


def _by_group(backend: str, entries: Sequence[_Entry]) -> Iterator[tuple[str, list[_Entry]]]:
    """Groups the recorded collectives by process group. Sends and receives are left out, since ranks differ in them."""
    groups: dict[tuple[str, int], dict[int, _Entry]] = {}
    for each in entries:
        if not each["is_p2p"]:
            # The calls of a coalesced batch share a sequence number, and only the last entry shows the batch's end.
            groups.setdefault((each["process_group"][0], each["pg_id"]), {})[each["collective_seq_id"]] = each
    # Group names are reused after destroy_process_group(), so a later group replaces an earlier one of its name.
    yield from {f"{backend}:{name}": list(numbered.values()) for (name, _), numbered in groups.items()}.items()


def _group_named(name: str) -> Any:
    """Returns the process group with this name, or ``None`` if it is destroyed or was not made by ``new_group()``."""
    names = sys.modules["torch.distributed"].distributed_c10d._world.pg_names
    return next((group for group, its_name in list(names.items()) if its_name == name), None)


def _members(name: str) -> list[int]:
    group = _group_named(name)
    return [] if group is None else sorted(sys.modules["torch.distributed"].get_process_group_ranks(group))


def _has_been_replaced(backend: str, name: str) -> bool:
    """Returns whether this process group name was reused by a new, still unused group, so its entries are stale."""
    with suppress(RuntimeError):  # The group may lack this backend, and some backends do not count their collectives.
        if (group := _group_named(name)) is not None:
            # A group with both backends would give NCCL's count, even if it has carried only gloo's calls.
            own = group._get_backend(sys.modules["torch"].device(_BACKENDS[backend]))
            return bool(own._get_sequence_number_for_group() == 0)
    return False


def _is_waiting(called: Sequence[_Frame] | None, now: Sequence[_Frame]) -> bool:
    """Returns whether a thread, whose stack is ``now``, is blocked in a collective's call or in a ``wait()``.

    ``called`` is the stack at which the collective was called, or ``None`` if it was not recorded.
    """
    if re.search(r"\.wait\(\)", linecache.getline(*now[0])):
        return True
    if called is None:
        return "/torch/distributed/" in now[0][0] or "/torch/autograd/" in now[0][0]
    # A collective that autograd's native thread has called has no Python frames.
    return not called or _users_line(called) == _users_line(now)


def _may_call_a_collective(frame: FrameType) -> bool:
    """Returns whether a stack frame is in code that may call a collective.

    That is the user's code, torch.distributed, or any library that imports torch, since the user's code may be an
    installed package.
    """
    file, torch = frame.f_code.co_filename, sys.modules["torch"]
    if file.startswith((_PACKAGE, "<frozen")):
        return False
    if file.startswith(f"{torch.__path__[0]}/"):
        return "/torch/distributed/" in file
    uses_torch = any(each is torch or each is torch.distributed for each in list(frame.f_globals.values()))
    return uses_torch or not file.startswith(_LIBRARIES)


def _users_line(frames: Sequence[_Frame]) -> str:
    """Returns "file:line" of the innermost frame in the user's code, or else of the innermost frame outside torch."""
    users = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    users += [frame for frame in frames if "/torch/" not in frame[0]]
    return "{}:{}".format(*users[0]) if users else ""


def _entered_at(entry: _Entry) -> float:
    return float(entry["time_created_ns"] / 1e9)
