"""What changes when checkpoints are large or many: the disk, the number of calls, the time, and the plan of a save."""

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from flytekit import task

from flytekitplugins.distributed import Distributed, DistributedError, Keep, get_context
from flytekitplugins.distributed.checkpoints import copies, uploader
from flytekitplugins.distributed.checkpoints.copies import WholeCopies
from flytekitplugins.distributed.checkpoints.format import Folder
from flytekitplugins.distributed.checkpoints.torch_state import planning
from flytekitplugins.distributed.storage.backend import FsspecBackend
from flytekitplugins.distributed.testing import fake_context
from tests.checkpoints.jobs import steps_in
from tests.rigs.commands import write
from tests.rigs.components import missing
from tests.rigs.processes import wait_until

PAIR = {"nnodes": 2, "nproc_per_node": 1}


def save(step, text="text", background=False):
    with get_context().save_checkpoint(step, background=background) as folder:
        (folder / str(get_context().rank)).write_text(text)
    return folder


# The local disk.


def test_a_rank_keeps_the_two_last_copies_and_those_whose_paths_it_has(job, monkeypatch):
    monkeypatch.setattr(copies, "_SPARE_BYTES", 0)
    writer = job(keep=Keep(last=9))
    folders = [Folder.at(str(writer.save(step))) for step in range(7)]
    own, other = (WholeCopies(writer.scratch, 0) for _ in range(2))

    def on_disk():
        return sorted(int(file.read_text()) for file in writer.scratch.glob("checkpoints/copies/*/state"))

    whole, file = writer.download(folders[0], "0", own), writer.download(folders[1], "1", own) / "state"
    writer.download(folders[2], "2", other)
    for step in (3, 4, 5):
        writer.download(folders[step], str(step), own)
    assert on_disk() == [0, 1, 2, 4, 5]
    assert type(pickle.loads(pickle.dumps(whole))) is type(Path()) and file.read_text() == "1"
    del whole, file, other
    writer.download(folders[6], "6", own)
    assert on_disk() == [5, 6]
    assert (writer.download(folders[0], "0", own) / "state").read_text() == "0"


@pytest.mark.parametrize(
    ("limit", "value", "left"), [("_SPARE_BYTES", 2**30, 8), ("_SPARE_BYTES", 250_000, 4), ("_SPARE_COPIES", 4, 5)]
)
def test_a_few_small_copies_stay_although_only_strings_point_to_them(limit, value, left, job, monkeypatch):
    monkeypatch.setattr(copies, limit, value)
    writer = job(keep=Keep(last=9))
    own, folders = WholeCopies(writer.scratch, 0), [writer.save(step, {"state": "x" * 100_000}) for step in range(8)]
    paths = [str(writer.download(Folder.at(str(each)), each.name, own)) for each in folders]
    assert sum(map(os.path.exists, paths)) == left and all(map(os.path.exists, paths[-2:]))


def test_going_through_all_checkpoints_needs_room_for_two(root):
    @task(task_config=Distributed(checkpoint_dir=root, keep_checkpoints=Keep(every=1)))
    def evaluate() -> list[int]:
        copies._SPARE_BYTES = 0
        for step in range(6):
            save(step, str(step))
        checkpoints = get_context().list_checkpoints()
        assert [(each.path / "0").read_text() for each in checkpoints * 2] == list("012345") * 2
        return [len(list(each.path.parent.iterdir())) for each in checkpoints]

    assert evaluate() == [2] * 6


@pytest.mark.parametrize(("background", "most"), [(False, 1), (True, 2)])
def test_old_files_are_gone_before_the_ranks_write_however_slow_the_disk(background, most, monkeypatch):
    remove = uploader._remove
    monkeypatch.setattr(uploader, "_remove", lambda folders: (time.sleep(0.1), remove(folders)))

    @task(task_config=Distributed())
    def train() -> int:
        counts = []
        for step in range(6):
            with get_context().save_checkpoint(step, background=background) as folder:
                counts.append(len(list(folder.parent.iterdir())))
                (folder / "state").touch()
        return max(counts)

    assert 1 <= train() <= most


FILLS_THE_DISK = """
    import gc, sys, torch
    from flytekit import task
    from flytekitplugins.distributed import Distributed, DistributedError, get_context

    @task(task_config=Distributed(checkpoint_dir=sys.argv[1]))
    def train() -> None:
        ctx, state = get_context(), {"weights": torch.zeros(12 * 2**18)}

        def save_plainly():
            with ctx.save_checkpoint(2) as folder:
                torch.save(state, folder / "state.pt")

        if sys.argv[2] == "ample":
            return ctx.save_state(1, state)
        for call in (lambda: ctx.load_checkpoint().path, lambda: ctx.load_state(state), save_plainly,
                     lambda: ctx.save_state(2, state)):
            try:
                call()
            except DistributedError as error:
                print(error)
            gc.collect()  # torch 2.4 leaves the file of a failed save open.
        ctx.save_state(3, {"weights": torch.zeros(2**18)})

    train()
"""


@pytest.mark.slow
def test_a_full_disk_says_what_is_needed_what_is_free_and_how_to_get_more(root, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        missing("this user cannot mount a small disk")
    program = [sys.executable, write(tmp_path / "fills.py", FILLS_THE_DISK), root]
    (disk := tmp_path / "disk").mkdir()
    subprocess.run([*program, "ample"], check=True)
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$TMPDIR" && exec "$@"', "sh"]
    done = subprocess.run(
        [*mounted, *program, "small"], env={**os.environ, "TMPDIR": disk}, capture_output=True, text=True
    )
    errors = re.findall(
        r"is full, so it could not (\w+ the \w+).* room for (\d)\.\d MiB, and that needs (.+?)\. A.*TMPDIR", done.stdout
    )
    assert errors == [
        ("download the checkpoint", "8", "about 12.0 MiB"),
        ("download the checkpoint", "8", "about 12.0 MiB"),
        ("write the checkpoint", "8", "more"),
        ("write the state", "8", "about 12.0 MiB"),
    ], done.stdout + done.stderr
    assert steps_in(root) == [1, 3]


def test_another_disk_that_is_full_is_not_taken_for_the_checkpoints():
    with fake_context() as ctx, pytest.raises(OSError, match="No space left"), ctx.save_checkpoint(1):
        Path("/dev/full").write_text("text")


# Many checkpoints.


def calls_of(member, action):
    calls = []
    member.intercept = lambda name, arguments, call: (calls.append(name), call())[1]
    assert action(member)
    return len(calls)


def add_copies(root, count, *, by_as_many_jobs):
    """Multiplies the root's only checkpoint, as if ``count`` had been kept. Step 7 has the lowest loss."""
    [first] = root.glob("*-step-*")
    manifest, token = json.loads((first / "manifest.json").read_text()), first.name[-8:]
    for step in range(2, count + 1):
        number = step * 10**6 + 1 if by_as_many_jobs else 10**6 + step
        copy = shutil.copytree(first, root / f"{number:012d}-step-{step}-{token}")
        labels = {"step": step, "metrics": {"loss": abs(step - 7)}, "tag": f"tag-{step}"}
        (copy / "manifest.json").write_text(json.dumps(manifest | labels))


ACTIONS = {
    "save": lambda job: job.save(10**6, metrics={"loss": 5}),
    "latest": lambda job: job.load(),
    "step": lambda job: job.step("step", 3) == 3,
    "absent step": lambda job: job.step("step", 10**7) is None,
    "best": lambda job: job.step("best") == 7,
    "tag": lambda job: job.step("tag", "tag-9") == 9,
}


@pytest.mark.parametrize("by_as_many_jobs", [False, True])
@pytest.mark.parametrize(
    "keep", [Keep(every=1, best="loss", mode="min"), Keep(last=10**6, best="loss", mode="min")], ids=["every", "last"]
)
def test_calls_do_not_grow_with_the_checkpoints_that_are_kept(keep, by_as_many_jobs, job, tmp_path):
    counts = []
    for count in (30, 2000 if keep.every and not by_as_many_jobs else 90):
        root = tmp_path / str(count)
        (first := job(root, keep=keep)).save(1, metrics={"loss": 6})
        first.store.close()
        add_copies(root, count, by_as_many_jobs=by_as_many_jobs)
        job(root, keep=keep).save(10**5, metrics={"loss": 5})  # The first save among them reads them all, once.
        counts.append({name: calls_of(job(root, keep=keep), action) for name, action in ACTIONS.items()})
        assert len(steps_in(root)) == count + 2
    assert counts[0] == counts[1] and max(counts[1].values()) < 50


@pytest.fixture
def indexed(job, root):
    """A root with 20 checkpoints, of which the index knows 17."""
    writer = job(keep=Keep(last=20, best="loss", mode="min"))
    for step in range(1, 21):
        writer.save(step, metrics={"loss": abs(step - 7)})
    writer.store.close()
    assert len(json.loads((root / "flyte-distributed-index.json").read_text())["checkpoints"]) == 17
    return writer.keep


def test_the_index_is_never_believed_about_what_is_loaded_or_removed(indexed, job, root):
    for step in (1, 7):
        next(root.glob(f"*-step-{step}-*/files/state")).unlink()
    with pytest.raises(DistributedError, match=r"The best checkpoint, at .*step-7-.* is damaged"):
        job(keep=indexed).load("best")
    shutil.rmtree(next(root.glob("*-step-7-*")))
    assert job(keep=indexed).step("best") == 6
    later = job(keep=indexed)
    for step in (21, 22, 23):
        later.save(step)
    assert steps_in(root) == [1, *range(3, 7), *range(8, 24)]


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2}', '{"format": 1, "checkpoints": {}, "origins": {"1": 2}}', "entry"]
)
def test_an_index_that_cannot_be_read_costs_only_time(text, indexed, job, root):
    index = root / "flyte-distributed-index.json"
    index.write_text(index.read_text().replace('"size":1', '"size":null') if text == "entry" else text)
    assert job(keep=indexed).step("best") == 7
    job(keep=indexed).save(21)
    assert steps_in(root) == list(range(2, 22)) and len(json.loads(index.read_text())["checkpoints"]) == 21


# Time.


@pytest.mark.parametrize("background", [False, True])
def test_the_log_says_once_and_while_it_lasts_that_a_save_takes_longer_than_the_grace_period(
    background, monkeypatch, caplog
):
    write_parts = FsspecBackend.write_parts

    def until_it_is_said(self, uri, *rest):
        if "/files/" in uri:
            wait_until(lambda: "longer than grace_period" in caplog.text, "the warning")
            time.sleep(0.3)
        write_parts(self, uri, *rest)

    monkeypatch.setattr(FsspecBackend, "write_parts", until_it_is_said)

    @task(task_config=Distributed(**PAIR, grace_period=0.2))
    def train() -> None:
        for step in (1, 2):
            save(step, "x" * 1024, background)

    train()
    assert re.findall(r"checkpoint of (.*) is taking longer than grace_period \(0.2 s\)", caplog.text) == [
        "step 1 (2.0 KiB)"
    ]


@pytest.mark.parametrize("other", ["same", "diff", "longer"])
def test_files_of_one_name_are_compared_although_they_are_hashed_as_they_are_sent(other, root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root))
    def train() -> None:
        with get_context().save_checkpoint(1) as folder:
            (folder / "config").write_text(other if get_context().rank else "same")

    if other == "same":
        train()
    else:
        with pytest.raises(DistributedError, match="different bytes under one name in a checkpoint: config"):
            train()
    assert [file.read_text() for file in root.glob("*/files/config")] == (["same"] if other == "same" else [])


def test_a_rank_leaves_obstore_to_the_workers_that_it_forks(cloud):
    @task(task_config=Distributed(checkpoint_dir=f"{cloud.uri}/run"))
    def train() -> list[str]:
        ctx, state = get_context(), {"weights": torch.ones(3)}
        ctx.save_state(1, state)
        save(2)
        assert ctx.load_state(state, 1) == 1 and ctx.load_checkpoint(1).path.is_dir()
        return [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]

    assert not [name for name in train() if "tokio" in name]
    assert [file for file in Path("/proc/self/task").glob("*/comm") if "tokio" in file.read_text()]


def test_every_host_copies_a_share_of_an_export_and_a_wrong_byte_is_not_exported(cloud, monkeypatch):
    from flytekit.core.data_persistence import FileAccessProvider

    monkeypatch.setattr(
        FileAccessProvider, "get_random_remote_directory", lambda self: f"{cloud.uri}/{os.urandom(4).hex()}"
    )
    export, shares = uploader._export, []
    monkeypatch.setattr(
        uploader, "_export", lambda request, storage: (shares.append([*request.files]), export(request, storage))
    )

    @task(task_config=Distributed(**PAIR, checkpoint_dir=f"{cloud.uri}/run", inputs_may_change=True))
    def train(saves: bool) -> str:
        for step in (1, 2) if saves else ():
            save(step, str(step))
        return get_context().load_checkpoint().export()

    assert cloud.files(train(saves=True)) == {"0": b"2", "1": b"2"} and sorted(shares) == [["0"], ["1"]]
    [name] = [name for name in cloud.files(f"{cloud.uri}/run") if re.search("-step-2-.*/files/1", name)]
    cloud.client().put_object(Bucket=cloud.bucket, Key=f"run/{name}", Body=b"9")
    with pytest.raises(DistributedError, match="has changed since it was saved"):
        train(saves=False)
    assert cloud.files(train(saves=False)) == {"0": b"1", "1": b"1"}


@pytest.mark.parametrize("mishap", ["stop", "failure"])
def test_an_export_that_is_stuck_holds_up_neither_a_stop_nor_a_failure(mishap, root, tmp_path, monkeypatch):
    ended = threading.Event()

    def stuck(request, storage):
        (tmp_path / "exporting").touch()
        storage.clock.sleep(3600)
        ended.set()

    monkeypatch.setattr(uploader, "_export", stuck)

    @task(task_config=Distributed(**PAIR, checkpoint_dir=root, grace_period=3600))
    def train() -> None:
        save(1)
        if get_context().rank == 0:
            (tmp_path / "uri").write_text(get_context().load_checkpoint().export())
            return
        wait_until((tmp_path / "exporting").exists, "the export")
        assert mishap == "stop", "the rank has failed"
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(
        (DistributedError, AssertionError), match="SIGTERM" if mishap == "stop" else "the rank has failed"
    ):
        train()
    assert ended.wait(60)
    assert mishap == "failure" or Path((tmp_path / "uri").read_text()).is_relative_to(root)


# The plan of a save.


@pytest.mark.slow
def test_a_plan_is_reused_only_while_the_structure_and_what_differs_between_the_ranks_are_unchanged(root):
    @task(task_config=Distributed(**PAIR, checkpoint_dir=root, keep_checkpoints=Keep(every=1)))
    def train() -> list[bool]:
        from torch.distributed._tensor import Shard, distribute_tensor
        from torch.distributed.device_mesh import init_device_mesh

        ctx, plan, made = get_context(), planning._plan, []
        ctx.init_process_group()
        planning._plan = lambda *arguments: (made.append(1), plan(*arguments))[1]
        mesh, square, rank = init_device_mesh("cpu", (2,)), torch.arange(16.0).view(4, 4), ctx.rank
        values = [
            *(torch.full([2], number) for number in (1.0, 2.0, 3.0 + rank, 5.0 + rank, 7.0)),
            torch.full([3], 8.0),
            torch.full([3], 9),
            torch.full([3 + rank], 10),
            *(
                distribute_tensor(square + number, mesh, [Shard(dimension)])
                for number, dimension in enumerate((0, 0, 1))
            ),
        ]
        planned = []
        for step, value in enumerate(values):
            ctx.save_state(step, {"value": value})
            planned.append(bool(made))
            made.clear()
        for step, value in enumerate(values):
            ctx.load_state(state := {"value": torch.zeros_like(value)}, step)
            assert torch.equal(state["value"], value)
        return planned

    assert train() == [True, False, True, False, True, True, True, True, True, False, True]
