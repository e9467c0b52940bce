"""How parts share the budget of requests, and what a failure, a cancellation, a fork or an exit does to a transfer."""

import gc
import hashlib
import multiprocessing
import os
import random
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from time import sleep

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import DistributedError
from flytekitplugins.distributed.concurrency import in_parallel, start_thread
from flytekitplugins.distributed.storage import parts
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.storage.parts import PART_BYTES, REQUESTS_PER_HOST, part_bytes, split
from flytekitplugins.distributed.storage.retries import storage_errors
from tests.checkpoints.jobs import FakeTime, intercepted_storage
from tests.rigs.clouds import EVERY_CLOUD, refusal
from tests.rigs.processes import DEADLINE, wait_until


def zeros(file, size):
    with file.open("wb") as output:
        output.truncate(size)
    return file


def free_slots(storage):
    taken = 0
    while storage.budget.acquire(blocking=False):
        taken += 1
    storage.budget.release(taken)
    return taken


class Gate:
    """Holds the requests that carry a file's bytes until it is opened, and counts them."""

    def __init__(self, is_held):
        self._is_held, self.opened, self.held = is_held, threading.Event(), []

    def __call__(self, request):
        if self._is_held(request) and not self.opened.is_set():
            self.held.append(request.path)
            assert self.opened.wait(DEADLINE)


@pytest.mark.parametrize("cloud", EVERY_CLOUD, indirect=True)
@pytest.mark.parametrize("sizes", [[7], [3, 3, 1], [0.1] * 12], ids=["one file", "three files", "small files"])
def test_all_files_share_one_budget_in_both_directions_and_a_document_does_not_wait(sizes, cloud, tmp_path):
    storage = Storage(budget=threading.Semaphore(5))
    files = [zeros(tmp_path / str(number), int(size * PART_BYTES)) for number, size in enumerate(sizes)]
    stored = [f"{cloud.uri}/files/{file.name}" for file in files]
    for method, pairs in (("PUT", zip(files, stored, strict=True)), ("GET", zip(stored, files, strict=True))):
        gate = cloud.proxy.rule = Gate(lambda request, m=method: request.method == m and "/files/" in request.path)
        copies = [start_thread(lambda pair=pair: storage.copy(*pair)) for pair in pairs]
        wait_until(lambda g=gate: len(g.held) >= 5, "the budget to be spent")
        storage.write(document := f"{cloud.uri}/lease-{method}", b"alive")
        assert storage.read(document) == b"alive" and len(gate.held) == 5
        gate.opened.set()
        assert [copy.result()["size"] for copy in copies] == [int(size * PART_BYTES) for size in sizes]
    assert free_slots(storage) == 5


@pytest.mark.slow
def test_one_file_has_the_whole_budget_and_no_more_of_it_is_read_than_is_being_sent(cloud, tmp_path):
    read = []

    def count(name, arguments, call):
        if name == "read":
            read.append(arguments[1])
        return call()

    gate = cloud.proxy.rule = Gate(lambda request: request.is_part)
    storage, file = intercepted_storage(count), zeros(tmp_path / "file", (REQUESTS_PER_HOST + 3) * PART_BYTES)
    copy = start_thread(lambda: storage.copy(file, f"{cloud.uri}/file"))
    wait_until(lambda: len(gate.held) == REQUESTS_PER_HOST, "the budget to be spent")
    assert len(read) == REQUESTS_PER_HOST
    gate.opened.set()
    assert copy.result()["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()
    assert sorted(read) == split((0, file.stat().st_size))


@pytest.mark.parametrize("seed", range(5))
def test_many_transfers_with_few_slots_and_failures_neither_deadlock_nor_lose_a_slot(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 10)
    draw = random.Random(seed)

    def flaky(name, arguments, call):
        if name == "write_parts" and draw.random() < 0.3:
            next(arguments[1], None)
            raise ConnectionResetError
        if name == "read" and draw.random() < 0.1:
            raise TimeoutError
        return call()

    storage = replace(intercepted_storage(flaky), budget=threading.Semaphore(3), clock=FakeTime().clock())
    contents = {str(number): draw.randbytes(draw.randrange(200)) for number in range(40)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    found = in_parallel(lambda name: storage.copy(tmp_path / name, tmp_path / "copies" / name), contents, 32)
    assert [each["sha256"] for each in found] == [hashlib.sha256(each).hexdigest() for each in contents.values()]
    assert {file.name: file.read_bytes() for file in (tmp_path / "copies").iterdir()} == contents
    assert free_slots(storage) == 3


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 2**30) | st.integers(0, 5 * 2**40))
def test_the_parts_of_any_file_cover_it_within_the_stores_limits(size):
    spans = split((0, size), part_bytes(size))
    assert len(spans) <= 10_000 and [0, *(end for _, end in spans)] == [*(start for start, _ in spans), size]
    assert all(5 * 2**20 <= end - start <= 5 * 2**30 for start, end in spans[:-1])


def test_a_source_that_keeps_failing_gets_its_time_once_and_leaves_no_file(tmp_path):
    def broken(name, arguments, call):
        if name == "read" and arguments[1][0]:
            raise TimeoutError("no answer")
        return call()

    storage = replace(intercepted_storage(broken), clock=(time := FakeTime()).clock())
    with pytest.raises(TimeoutError, match="no answer"):
        storage.copy(zeros(tmp_path / "file", PART_BYTES + 1), tmp_path / "to" / "file")
    assert 300 <= time.now <= 305 and not list(tmp_path.glob("to/*"))


def test_a_file_that_shrinks_is_copied_as_it_is_then_and_a_copy_onto_itself_loses_nothing(tmp_path):
    def shrinking(name, arguments, call):
        if name == "read":
            os.truncate(file, 3)
        return call()

    (file := tmp_path / "file").write_text("longer")
    assert intercepted_storage(shrinking).copy(file, f"file://{file}")["size"] == 3
    assert file.read_text() == "lon"


def test_a_cancelled_upload_ends_and_leaves_neither_a_file_nor_its_parts(cloud, tmp_path):
    gate = cloud.proxy.rule = Gate(lambda request: request.is_part)
    storage, cancelled = Storage(budget=threading.Semaphore(2)), threading.Event()
    file = zeros(tmp_path / "file", 9 * PART_BYTES)
    copy = start_thread(lambda: storage.until(cancelled).copy(file, f"{cloud.uri}/run/file"))
    wait_until(lambda: len(gate.held) == 2, "the first parts")
    cancelled.set()
    gate.opened.set()
    with pytest.raises(DistributedError, match="given up"):
        copy.result()
    calls = Counter(method for method, _, _ in cloud.proxy.seen)
    assert calls["PUT"] <= 2 and calls["DELETE"] == 1 and not cloud.files(f"{cloud.uri}/run")
    # The thread that reads ahead may hold a slot for a moment longer, until it sees that the copy has ended.
    assert all(storage.budget.acquire(timeout=DEADLINE) for _ in range(2)) and not storage.budget.acquire(False)


def test_an_outage_that_outlasts_the_parts_own_retries_begins_the_file_again(cloud, tmp_path, time_limits):
    time_limits(part_retries=0.2)

    def until_the_second_upload(request):
        begun.extend([1] if request.target.endswith(("?uploads", "?uploads=")) else [])
        return refusal(503, "SlowDown") if request.is_part and len(begun) < 2 else None

    begun, cloud.proxy.rule, storage = [], until_the_second_upload, Storage()
    storage.copy(zeros(tmp_path / "file", PART_BYTES + 1), f"{cloud.uri}/run/file")
    assert cloud.files(f"{cloud.uri}/run") == {"file": bytes(PART_BYTES + 1)}
    assert free_slots(storage) == REQUESTS_PER_HOST


def test_a_part_that_gets_no_answer_is_sent_again_alone(cloud, tmp_path, time_limits):
    time_limits(store_silence=5)
    gate = cloud.proxy.rule = Gate(lambda request: "partNumber=2" in request.target and not gate.held)
    Storage().copy(zeros(tmp_path / "file", PART_BYTES + 1), f"{cloud.uri}/file")
    assert gate.held and sum(method == "POST" for method, _, _ in cloud.proxy.seen) == 2
    gate.opened.set()


def test_parts_get_more_time_once_the_link_has_proved_slow(cloud, tmp_path, time_limits):
    time_limits(store_silence=0.5, part_retries=0.1)
    cloud.proxy.rule = lambda request: sleep(1) if request.is_part else None
    Storage(timeout=60).copy(zeros(tmp_path / "file", PART_BYTES + 1), f"{cloud.uri}/run/file")
    assert cloud.files(f"{cloud.uri}/run") == {"file": bytes(PART_BYTES + 1)}


def test_a_role_that_may_not_abort_an_upload_does_not_make_an_outage_lasting(cloud, tmp_path):
    answers = {"PUT": refusal(400, "RequestTimeout"), "DELETE": refusal(403, "AccessDenied")}
    cloud.proxy.rule = lambda request: answers.get(request.method)
    with (
        pytest.raises(DistributedError, match=r"parts could not be removed|RequestTimeout") as raised,
        storage_errors("save"),
    ):
        Storage(timeout=0).copy(zeros(tmp_path / "file", PART_BYTES + 1), f"{cloud.uri}/file")
    assert raised.value.retryable


@pytest.mark.parametrize("options", [{}, {"requester_pays": True}], ids=["obstore", "fsspec"])
def test_a_copy_that_fails_halfway_leaves_the_stored_file_as_it_was(options, cloud, tmp_path, monkeypatch):
    def broken(name, arguments, call):
        if name == "read" and arguments[1][0]:
            raise IsADirectoryError
        return call()

    monkeypatch.setitem(fsspec.config.conf, "s3", {**options, "endpoint_url": cloud.proxy.url})
    (storage := intercepted_storage(broken)).write(f"{cloud.uri}/run/file", b"old")
    with pytest.raises(IsADirectoryError):
        storage.copy(zeros(tmp_path / "file", PART_BYTES + 1), f"{cloud.uri}/run/file")
    gc.collect()
    assert cloud.files(f"{cloud.uri}/run") == {"file": b"old"}


def test_a_store_that_falls_silent_is_asked_again(cloud, time_limits):
    time_limits(store_silence=0.5)
    (storage := Storage()).write(f"{cloud.uri}/file", b"text")
    gate = Gate(lambda request: not gate.held)
    cloud.proxy.rule = gate
    assert storage.read(f"{cloud.uri}/file") == b"text" and gate.held
    gate.opened.set()


@pytest.mark.parametrize(
    "status_and_code", [(400, "ExpiredToken"), (403, "RequestTimeTooSkewed"), (400, "InvalidToken")]
)
@pytest.mark.parametrize("options", [{}, {"requester_pays": True}], ids=["obstore", "fsspec"])
def test_a_token_that_has_run_out_and_a_wrong_clock_are_retryable(status_and_code, options, cloud, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {**options, "endpoint_url": cloud.proxy.url})
    answer = refusal(*status_and_code, "<Token-0>the session's token</Token-0>")
    cloud.proxy.rule = lambda request: answer if request.path.endswith("file") else None
    with pytest.raises(DistributedError) as raised, storage_errors("save"):
        Storage(timeout=0).write(f"{cloud.uri}/file", b"")
    assert raised.value.retryable and "session's token" not in str(raised.value)


@pytest.mark.parametrize("cloud", ["gcs"], indirect=True)
def test_a_closed_port_is_named_as_the_cause(cloud, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "gs", {"endpoint_url": "http://127.0.0.1:9"})
    with pytest.raises(OSError, match="Connection refused"):
        Storage(timeout=0).read(f"{cloud.uri}/file")


@pytest.mark.parametrize("name", ["a//b", "a\ttab"])
def test_a_name_that_obstore_refuses_goes_through_fsspec(name, cloud, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": cloud.proxy.url})
    storage, root = Storage(), f"{cloud.uri}/run"
    storage.copy(zeros(tmp_path / "file", 3), f"{root}/{name}")
    assert storage.sizes(root) == {name: 3} and cloud.files(root) == {name: bytes(3)}
    storage.remove_tree(root)
    assert not cloud.files(root) and capsys.readouterr().err.count("through fsspec, which is slower") == 1


def test_a_folders_marker_is_no_file_and_a_page_keeps_its_type(cloud, tmp_path):
    storage, client = Storage(), cloud.client()
    for marker in ("run/", "run/inner/"):
        client.put_object(Bucket=cloud.bucket, Key=marker)
    storage.copy(zeros(tmp_path / "file", 3), f"{cloud.uri}/run/inner/deck.html")
    assert (storage.sizes(f"{cloud.uri}/run"), storage.names(f"{cloud.uri}/run")) == ({"inner/deck.html": 3}, {"inner"})
    assert client.head_object(Bucket=cloud.bucket, Key="run/inner/deck.html")["ContentType"] == "text/html"


def test_a_process_that_was_forked_after_a_transfer_can_read_too(cloud, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": cloud.proxy.url})
    (storage := Storage()).write(uri := f"{cloud.uri}/file", b"text")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(storage.read(uri) != b"text" or Storage().size(uri) != 4), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_process_exits_cleanly_in_the_middle_of_an_upload(cloud, tmp_path):
    gate = cloud.proxy.rule = Gate(lambda request: request.is_part)
    program = f"""if True:
        from flytekitplugins.distributed.concurrency import in_parallel, start_thread
        from flytekitplugins.distributed.storage.files import Storage
        copy = lambda name: Storage().copy({str(zeros(tmp_path / "file", 4 * PART_BYTES))!r}, "{cloud.uri}/" + name)
        start_thread(lambda: in_parallel(copy, "ab"))
        input()
    """
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        wait_until(lambda: len(gate.held) == 8, "the parts")
        assert process.communicate(b"\n", timeout=60)[1] == b"" and process.returncode == 0
    gate.opened.set()
