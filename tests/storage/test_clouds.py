"""Files and whole jobs on each cloud. `make test-stores` adds the real servers to the stand-ins."""

import hashlib
import itertools
import json
import random
import threading

import pytest
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.concurrency import start_thread
from flytekitplugins.distributed.storage.files import Storage
from flytekitplugins.distributed.storage.parts import PART_BYTES
from flytekitplugins.distributed.storage.retries import storage_errors
from tests.rigs.clouds import EVERY_CLOUD, refusal
from tests.rigs.processes import wait_until
from tests.rigs.quick_ranks import use_quick_ranks

pytestmark = pytest.mark.parametrize("cloud", EVERY_CLOUD, indirect=True)
NAMES = ["plain", "in/a b+c", "100%25", "what?#&=", "shard[0]*", "größe", "x" * 200]


def local_file(folder, size):
    (file := folder / f"{size}.bin").write_bytes(random.Random(size).randbytes(size))
    return file


def test_files_of_any_size_and_name_come_back_and_go_away(cloud, tmp_path):
    storage, root = Storage(), f"{cloud.uri}/run [1]"
    sizes = [0, 1, PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, 2 * PART_BYTES, 5]
    files = {name: local_file(tmp_path, size) for name, size in zip(NAMES, sizes, strict=True)}
    assert (storage.names(root), storage.sizes(root), storage.read(f"{root}/a"), storage.size(f"{root}/a")) == (
        set(),
        {},
        None,
        None,
    )
    for name, file in files.items():
        described = {"size": file.stat().st_size, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
        assert storage.copy(file, f"{root}/{name}") == storage.copy(f"{root}/{name}", tmp_path / "back") == described
        assert (tmp_path / "back").read_bytes() == file.read_bytes()
        assert storage.copy(f"{root}/{name}", f"{root} and more/{name}") == described
    storage.remove_tree(f"{root} and more")
    storage.write(f"{root} and more/kept", b"kept")

    assert cloud.files(root) == {name: file.read_bytes() for name, file in files.items()}
    assert storage.sizes(root) == dict(zip(NAMES, sizes, strict=True))
    assert storage.names(root) == {name.partition("/")[0] for name in NAMES}
    assert storage.modified(f"{root}/plain").tzinfo and storage.names(cloud.uri) == {"run [1]", "run [1] and more"}
    storage.remove(f"{root}/absent")
    storage.remove_tree(root)
    assert (cloud.files(root), cloud.files(f"{root} and more")) == ({}, {"kept": b"kept"})


def test_an_outage_in_the_middle_of_a_file_repeats_only_the_parts_that_failed(cloud, tmp_path):
    storage, file, uri = Storage(), local_file(tmp_path, 3 * PART_BYTES), f"{cloud.uri}/run/file"
    for source, target, is_part in (
        (file, uri, lambda r: r.is_part),
        (uri, tmp_path / "back", lambda r: r.method == "GET"),
    ):
        turns = itertools.count()
        cloud.proxy.rule = lambda r, t=turns, p=is_part: refusal(503, "SlowDown") if p(r) and 1 <= next(t) < 6 else None
        storage.copy(source, target)
        assert next(turns) == 3 + 5
    assert (tmp_path / "back").read_bytes() == file.read_bytes()


@pytest.mark.parametrize("call", ["size", "read", "names", "write", "remove", "copy"])
def test_a_changed_key_is_read_again_and_is_no_reason_to_give_up_for_good(call, cloud, tmp_path):
    storage, uri = Storage(), f"{cloud.uri}/run/file"
    storage.write(uri, b"old")
    arguments = {"write": (uri, b"new"), "copy": (local_file(tmp_path, PART_BYTES + 1), uri)}.get(call, (uri,))
    cloud.change_key()
    with pytest.raises(DistributedError, match="CredentialsError") as raised, storage_errors("use the store"):
        getattr(storage.with_timeout(0), call)(*arguments)
    assert raised.value.retryable

    requests = len(cloud.proxy.seen)
    retrying = start_thread(lambda: getattr(storage, call)(*arguments))
    wait_until(lambda: len(cloud.proxy.seen) > requests, "a request with the old key")
    cloud.hand_out_key()
    assert retrying.result() == {"size": 3, "read": b"old", "names": set()}.get(call, retrying.result())
    stored = cloud.files(f"{cloud.uri}/run").get("file", b"")
    assert len(stored) == {"remove": 0, "copy": PART_BYTES + 1}.get(call, 3) and (stored == b"new") == (call == "write")


def test_a_refusal_fails_for_good_once_the_key_has_been_read_again(cloud):
    storage = Storage(timeout=60)
    cloud.proxy.rule = lambda request: refusal(403, "AccessDenied") if request.method == "PUT" else None
    with pytest.raises(DistributedError, match="AccessDenied") as refused, storage_errors("save"):
        storage.write(f"{cloud.uri}/file", b"")
    assert not refused.value.retryable
    assert sum(method == "PUT" for method, _, _ in cloud.proxy.seen) == 2


@pytest.mark.slow
def test_a_job_saves_loads_in_part_prunes_and_exports_through_an_outage_and_a_changed_key(cloud, tmp_path, monkeypatch):
    from flytekit.core.data_persistence import FileAccessProvider

    use_quick_ranks(monkeypatch)
    monkeypatch.setattr(FileAccessProvider, "get_random_remote_directory", lambda self: f"{cloud.uri}/exported")
    root, rows = f"{cloud.uri}/run", 3 * PART_BYTES // 4 // 1024
    config = Distributed(
        nnodes=2, nproc_per_node=1, checkpoint_dir=root, keep_checkpoints=Keep(last=2), inputs_may_change=True
    )

    @task(task_config=config)
    def train(is_first: bool) -> str:
        ctx = get_context()
        ctx.init_process_group()
        state = {"large": torch.zeros(rows, 1024), "small": torch.zeros(8), "own": torch.zeros(PART_BYTES // 4)}
        if is_first:
            for step in range(1, 5):
                for tensor in state.values():
                    tensor += 1
                state["own"][0] = ctx.rank
                ctx.save_state(step, state, background=step % 2 == 1)
            return ctx.load_checkpoint().export()
        del state["large"]
        assert ctx.load_state(state) == 4
        assert state["small"].tolist() == [4] * 8 and state["own"][:2].tolist() == [ctx.rank, 4]
        return ""

    parts, changing = itertools.count(), threading.Lock()

    def trouble(request):
        if request.is_part and "-step-2-" in request.path and next(parts) < 8:
            return refusal(503, "ServerBusy")
        if request.is_part and "-step-3-" in request.path and changing.acquire(blocking=False):
            cloud.change_key()
            cloud.hand_out_key()
        return None

    cloud.proxy.rule = trouble
    exported = train(is_first=True)
    assert changing.locked() and next(parts) > 8 and exported.startswith(cloud.uri)
    stored = cloud.files(root)
    assert sorted(json.loads(data)["step"] for name, data in stored.items() if name.endswith("manifest.json")) == [3, 4]
    assert {name.split("-")[2] for name in stored} == {"3", "4"}
    last = {
        name.partition("/files/")[2]: data for name, data in stored.items() if "-step-4-" in name and "/files/" in name
    }
    assert cloud.files(exported) == last

    cloud.proxy.seen.clear()
    train(is_first=False)
    fetched = sum(length for method, path, length in cloud.proxy.seen if method == "GET" and path.endswith(".distcp"))
    assert 2 * PART_BYTES < fetched < 2.1 * PART_BYTES
    assert not getattr(cloud, "too_soon", None)
