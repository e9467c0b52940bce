"""A registered task's process and its output prefix, with a folder for the prefix."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from flyteidl.core.errors_pb2 import ErrorDocument
from fsspec.implementations.local import LocalFileSystem

from flytekitplugins.distributed import DistributedError, signals
from flytekitplugins.distributed.flyte1.task_process import FlytekitPrefix
from flytekitplugins.distributed.runtime.rank.stop_signal import surviving_sigterm
from flytekitplugins.distributed.storage.backend import FsspecBackend
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.task.output_prefix import PodEnding


@pytest.fixture(autouse=True)
def _restore_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


def ending_in(folder, files=LocalFileSystem, **options):
    return PodEnding(
        FlytekitPrefix(
            str(folder), Storage(lambda uri: FsspecBackend(files(auto_mkdir=True, skip_instance_cache=True)))
        ),
        **options,
    )


def refuse(ending, text):
    with pytest.raises(SystemExit) as ended:
        ending.refuse(DistributedError(text))
    assert ended.value.code == 0


def error_in(folder):
    return ErrorDocument.FromString((folder / "error.pb").read_bytes()).error.message


def test_a_slow_look_before_the_start_does_not_clear_the_verdict_that_was_stored_meanwhile(tmp_path):
    is_looking, may_look = threading.Event(), threading.Event()

    class SlowAtFirst(LocalFileSystem):
        def ls(self, *args, **kwargs):
            if not is_looking.is_set():
                is_looking.set()
                assert may_look.wait(60)
            return super().ls(*args, **kwargs)

    ending = ending_in(tmp_path, SlowAtFirst)
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(ending.may_start, everyone=True)
        assert is_looking.wait(60)
        refuse(ending, "the cause")
        may_look.set()
        starting.result()
    assert error_in(tmp_path) == "the cause"


def test_host_0_stores_its_verdict_without_the_right_to_list(tmp_path):
    class WriteOnly(LocalFileSystem):
        def ls(self, *args, **kwargs):
            raise PermissionError("Access Denied")

    refuse(ending_in(tmp_path, WriteOnly), "the cause")
    assert error_in(tmp_path) == "the cause"


@pytest.mark.parametrize(("has_operator", "shown"), [(False, "the newer"), (True, "the older")])
def test_an_error_from_before_the_start_is_replaced_only_where_it_cannot_be_a_peers(has_operator, shown, tmp_path):
    refuse(ending_in(tmp_path), "the older")
    ending = ending_in(tmp_path, has_operator=has_operator)
    ending.arrive()
    refuse(ending, "the newer")
    assert error_in(tmp_path) == shown


def test_only_a_process_that_is_a_rank_runs_the_sigterm_handler_of_the_tasks_module(tmp_path):
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
    ending_in(tmp_path).arrive()
    signals.defer_sigterm()
    signal.raise_signal(signal.SIGTERM)
    assert heard == []

    # The signal that came just before the process became a rank is not lost either.
    with surviving_sigterm(-1):
        assert heard == [True]
        signal.raise_signal(signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    assert heard == [True, True] and signals.take_pending()
