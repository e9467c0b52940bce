"""What a rank does about NCCL and CUDA graphs, in the real torch. gloo plays NCCL, and the graphs record nothing.

tests/gpu has the same cases for a real GPU.
"""

import pickle
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from flytekitplugins.distributed import get_context
from flytekitplugins.distributed.frameworks import torch as framework
from flytekitplugins.distributed.frameworks.devices import GpuShare
from flytekitplugins.distributed.frameworks.torch.recorder import FlightRecorder
from tests.checkpoints.state_cases import on_ranks
from tests.rigs.commands import python
from tests.rigs.quick_ranks import use_quick_ranks

c10d = dist.distributed_c10d


@pytest.fixture(autouse=True)
def quick_ranks(monkeypatch):
    use_quick_ranks(monkeypatch)


class GlooAsNccl(dist.ProcessGroupGloo):
    Options = dist.ProcessGroupNCCL.Options

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def start_as_on_gpus(**arguments):
    c10d.ProcessGroupNCCL = GlooAsNccl
    with mock.patch.object(framework, "_count_gpus", lambda: 2), mock.patch("torch.cuda.set_device"):
        framework.init_process_group(None, GpuShare(2, has_each_rank_its_own=True), arguments)
    assert dist.get_backend() == "cpu:gloo,cuda:nccl"


def minutes_of_nccl() -> list[float]:
    start_as_on_gpus()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    groups = (
        dist.group.WORLD,
        dist.new_group(),
        mesh.get_group("b"),
        dist.new_group(timeout=dist.default_pg_timeout * 2),
    )
    backends = [each._get_backend(torch.device("cuda")) for each in (*groups, dist.new_group(backend="gloo"))]
    return [each.options._timeout.total_seconds() / 60 for each in backends]


def test_every_group_has_nccls_own_timeout_unless_it_is_given_another():
    assert on_ranks(2, minutes_of_nccl) == [10, 10, 10, 60, 30] * 2


def recorded_groups() -> list[int]:
    start_as_on_gpus()
    for group in (None, None, dist.new_group()):
        dist.all_reduce(torch.ones(8), group=group)
    record = FlightRecorder(get_context().rank, 2).read()
    assert record.is_complete
    return [each.last_number for each in record.groups.values()]


def test_a_group_that_has_carried_only_gloos_calls_is_in_the_record():
    assert on_ranks(2, recorded_groups) == [2, 1] * 2


class Graph:
    """Begins a capture as torch's graphs do, and notes its end in a file."""

    def __init__(self, log=None):
        self.log = log

    def capture(self):
        with pytest.raises((AttributeError, TypeError)):  # torch's own part of the call needs a real graph.
            torch.cuda.CUDAGraph.capture_begin(self)
        return self

    def reset(self):
        if self.log:
            note(self.log, "reset")


def note(file, event):
    with open(file, "a") as log:
        log.write(f"{event} ")


def reads_after_a_capture() -> list[bool]:
    get_context().init_process_group()
    dist.all_reduce(torch.ones(8))
    recorder, asked = FlightRecorder(get_context().rank, 2), []

    def dump_nccl(with_entries, *_):
        if with_entries and threading.current_thread() is threading.main_thread():
            asked.append(with_entries)
        return pickle.dumps({})

    def is_read():
        asked.clear()
        with (
            mock.patch("torch.cuda.is_initialized", lambda: True),
            mock.patch.object(torch._C._distributed_c10d, "_dump_nccl_trace", dump_nccl),
        ):
            return [recorder.read() is not None, bool(recorder.arrivals()), bool(asked)]

    before = is_read()
    Graph().capture()
    return [*before, *is_read(), recorder.problem is None]


def test_a_process_that_has_captured_gives_no_record_and_queries_no_event():
    assert on_ranks(2, reads_after_a_capture) == [True, True, True, False, True, False, True] * 2


def keeps_a_graph(log: str) -> None:
    get_context().init_process_group()
    destroy = dist.destroy_process_group
    dist.destroy_process_group = lambda: (note(log, "destroy"), destroy())
    torch.a_graph = Graph(log).capture()


def test_live_graphs_are_freed_before_the_group_is_destroyed(tmp_path):
    on_ranks(1, keeps_a_graph, log=str(log := tmp_path / "log"))
    assert log.read_text() == "reset destroy "


@pytest.mark.slow
def test_a_rank_in_the_callers_process_keeps_its_graphs_and_its_group_until_the_exit(tmp_path):
    source = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.frameworks.test_torch_on_gpus import dist, keeps_a_graph, note, on_ranks
        on_ranks(1, keeps_a_graph, log="log")
        note("log", dist.is_initialized())
    """
    python(tmp_path / "caller.py", source, cwd=tmp_path, env={"FLYTE_DISTRIBUTED_LOCAL": "1x1"})
    assert (tmp_path / "log").read_text() == "True reset destroy "


def cannot_shut_down() -> None:
    get_context().init_process_group()
    destroy = dist.destroy_process_group

    def fail():
        dist.destroy_process_group = destroy
        destroy()
        raise RuntimeError("NCCL error: unhandled cuda error")

    dist.destroy_process_group = fail
    raise ValueError("the rank's own error")


def test_a_group_that_cannot_shut_down_does_not_hide_the_ranks_error(monkeypatch):
    monkeypatch.setenv("FLYTE_DISTRIBUTED_LOCAL", "1x1")
    with pytest.raises(ValueError, match="own error"):
        on_ranks(1, cannot_shut_down)


def has_a_recorder(that: str) -> None:
    readers = torch._C._distributed_c10d
    if that == "is missing":  # As before torch 2.8.
        del readers._dump_fr_trace
    elif that == "has changed":
        readers._dump_fr_trace = lambda *_: pickle.dumps({"pg_status": {"0": {"enqueued": 1}}})
    get_context().init_process_group()
    for _ in range(10):
        dist.barrier()
        time.sleep(0.1)


@pytest.mark.parametrize(("that", "lines"), [("is missing", 1), ("has changed", 1), ("works", 0)])
def test_one_line_says_that_the_recorder_cannot_be_read(that, lines, time_limits, capsys):
    time_limits(batch=0.05)
    on_ranks(2, has_a_recorder, that=that)
    assert capsys.readouterr().err.count(f"record of collectives of torch {torch.__version__} cannot be read") == lines
