"""What counts, what is removed, and what a failing store does to one job."""

import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import DistributedError, Keep
from flytekitplugins.distributed.checkpoints import format
from flytekitplugins.distributed.checkpoints.copies import WholeCopies
from flytekitplugins.distributed.checkpoints.downloader import confirm_visible
from flytekitplugins.distributed.checkpoints.locations import Locations
from flytekitplugins.distributed.checkpoints.requests import Query
from flytekitplugins.distributed.checkpoints.service import QueryCache
from flytekitplugins.distributed.checkpoints.uploader import Upload
from flytekitplugins.distributed.storage.files import Storage
from tests.checkpoints.jobs import steps_in

#: Written by the first release. It must open in every later one.
FORMAT_1 = Path(__file__).with_name("format-1")
#: The same format with what later releases add beside it: a generation, an origin, a notice and a history.
FORMAT_1_WITH_WRITERS = Path(__file__).with_name("format-1-with-writers")
LATEST = Query()


def failing(job, error, *, calls, times=float("inf"), seconds=float("inf")):
    """Makes those calls raise, so many times or for so long."""
    failed, until = [], job.time.now + seconds

    def intercept(name, arguments, call):
        if name in calls and len(failed) < times and job.time.now < until:
            failed.append(name)
            raise error
        return call()

    job.intercept = intercept
    return failed


def test_format_1_opens_whole_and_is_continued(job, tmp_path):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    pointer = tmp_path / "checkpoints.json"
    pointer.write_text(json.dumps({"format": 1, "root": str(old)}))
    later = job(Locations(str(tmp_path / "new"), earlier_pointers=(str(tmp_path / "never-ran.json"), str(pointer))))
    assert later.step() == 40
    assert later.read(later.load()) == {"state.txt": "weights\n", "inner/1.txt": "shard\n"}

    same_folder = job(old)
    same_folder.save(7)
    assert (job(old).step(), steps_in(old)) == (7, [7, 40])


def test_the_documents_beside_a_checkpoint_keep_their_meaning(job, tmp_path, time):
    sample = shutil.copytree(FORMAT_1_WITH_WRITERS, tmp_path / "sample")
    recovery = job(Locations(str(tmp_path / "new"), recovered=str(sample)))
    assert recovery.locations.find_roots(recovery.storage).recovered[1:] == ("s3://bucket/0", "s3://bucket/first")

    rerun = job(sample, run="another")
    assert rerun.read(rerun.load()) == {"state.txt": "weights\n"}
    assert time.now == 7.5
    with pytest.raises(DistributedError, match="differed in rate"):
        job(sample, run="third", inputs={"rate": "another hash"}).load()


def test_the_two_last_saved_are_kept_whatever_their_steps_and_nothing_else_is_touched(job, root):
    writer = job()
    assert writer.step() is None
    writer.save(900)
    (root / "notes.txt").touch()
    writer.upload(unfinished := writer.store.begin(901), {"state": "901"})
    writer.store.abandon(unfinished)
    assert writer.step() == job().step() == 900

    kept = [writer.save(step) for step in (1000, 5)]
    assert [path for path in sorted(root.iterdir()) if "-writer-" not in path.name] == [*kept, root / "notes.txt"]
    assert job().step() == 5


@pytest.mark.parametrize("times", [1, 3, 1000])
@pytest.mark.parametrize("skipped", range(8))
def test_a_folder_that_cannot_be_listed_is_never_a_reason_to_remove(times, skipped, job, root, monkeypatch):
    writer, scandir, calls = job(), os.scandir, []
    writer.save(1)
    writer.save(2)
    commit = writer.start_save(3)

    def stale(path):
        calls.append(path)
        if skipped < len(calls) <= skipped + times:
            raise OSError(errno.ESTALE, "Stale file handle")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", stale)
        commit()
    assert len(calls) > skipped or times == 1
    assert steps_in(root)[-2:] == [2, 3]
    assert writer.read(job().load()) == {"state": "3"}


DAMAGES = {
    "no file": lambda folder: (folder / "files" / "state").unlink(),
    "short file": lambda folder: (folder / "files" / "state").write_text(""),
    "cut manifest": lambda folder: (folder / "manifest.json").write_text('{"format": 1, "st'),
    "binary manifest": lambda folder: (folder / "manifest.json").write_bytes(b"\xff\x00\xfe"),
    "no object": lambda folder: (folder / "manifest.json").write_text("[]"),
    "escape": lambda folder: (folder / "manifest.json").write_text('{"format": 1, "step": 2, "files": {"../x": {}}}'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_set_aside_aloud_and_never_removed(damage, job, root, capsys):
    writer = job()
    writer.save(1)
    DAMAGES[damage](writer.save(2))
    later = job()
    assert writer.step() == later.step() == 1
    assert "damaged checkpoint" in capsys.readouterr().err
    later.save(3)
    assert steps_in(root) == [1, 2, 3]
    later.save(4)
    assert steps_in(root) == [2, 3, 4]


def test_starting_afresh_beside_damaged_checkpoints_is_an_error(job, root):
    writer = job()
    for folder in [writer.save(step, {"state": "s", "other": "o"}) for step in (1, 2)]:
        DAMAGES["no file"](folder)
    with pytest.raises(DistributedError, match=r"Every checkpoint is damaged.*step-2.*step-1.*remove them") as raised:
        job().step()
    assert not raised.value.retryable
    assert steps_in(root) == [1, 2]


def test_an_empty_checkpoint_counts_and_evicts_only_empty_ones(job, root):
    writer = job()
    for step in range(1, 7):
        writer.save(step, {"state": "s"} if step <= 2 else {})
    assert (job().step(), steps_in(root)) == (6, [1, 2, 5, 6])
    writer.save(7)
    writer.save(8)
    assert steps_in(root) == [7, 8]


def test_a_held_checkpoint_stays_until_it_is_let_go(job, root):
    writer = job()
    held = [str(writer.save(1))]
    for step in (2, 3, 4):
        writer.save(step, held=held)
    assert steps_in(root) == [1, 3, 4]
    writer.save(5)
    assert steps_in(root) == [4, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "other"), [("layers=[64,64]", "layers=6"), ("a*", "ab"), ("what?", "whatX")])
def test_names_are_literal_on_an_object_store(name, other, job, blobstore, s3):
    """As a pattern, the name would match the other one."""
    neighbour = job(f"{blobstore.prefix}/{other}", backends=s3)
    neighbour.save(1)
    writer = job(f"{blobstore.prefix}/{name}", backends=s3)
    for step in (1, 2, 3):
        writer.save(step, {"shard[0]": "s", "in/*": "t"})
    writer.store.close()

    assert {key.split("-")[2] for key in blobstore.list(writer.locations.root)} == {"2", "3"}
    assert writer.read(writer.load()) == {"shard[0]": "s", "in/*": "t"}
    assert neighbour.step() == 1


def test_a_name_that_looks_like_a_chain_of_protocols_is_a_name(tmp_path):
    storage = Storage()
    storage.write(f"{tmp_path}/encoder::0.pt", b"weights")
    assert storage.read(f"{tmp_path}/encoder::0.pt") == (tmp_path / "encoder::0.pt").read_bytes() == b"weights"


EVERY_CALL = ("names", "sizes", "size", "read", "write", "write_parts")


@pytest.mark.parametrize("call", EVERY_CALL)
@pytest.mark.parametrize("error", [OSError(errno.EBUSY, "Slow down"), TimeoutError(), RuntimeError("an SDK's own")])
def test_an_outage_of_minutes_is_waited_out(call, error, job):
    writer = job()
    failed = failing(writer, error, calls=[call], seconds=290)
    writer.save(1)
    assert writer.storage.size(writer.load().manifest)
    assert writer.read(writer.load()) == {"state": "1"}
    assert failed


@pytest.mark.parametrize("action", [lambda job: job.save(2), lambda job: job.step()], ids=["save", "load"])
def test_a_longer_outage_is_retryable(action, job, time):
    writer = job()
    writer.save(1)
    failing(writer, OSError(errno.EIO, "Service unavailable"), calls=EVERY_CALL)
    with pytest.raises(DistributedError, match=r"Service unavailable.*Earlier checkpoints are untouched") as raised:
        action(writer)
    assert raised.value.retryable and 300 <= time.now <= 305
    assert job().step() == 1


def test_an_upload_that_fails_after_a_long_time_is_still_retried(job, time):
    writer = job()

    def slow_and_then_reset(name, arguments, call):
        if name == "write_parts" and time.now == 0:
            time.sleep(3600)
            raise ConnectionResetError
        return call()

    writer.intercept = slow_and_then_reset
    writer.save(1)
    assert job().step() == 1


class AzureRefusal(Exception):
    status_code = 403


@pytest.mark.parametrize(
    "error",
    [
        PermissionError("Access Denied"),
        OSError(errno.ENOSPC, "No space"),
        OSError(errno.EDQUOT, "Quota"),
        OSError("Forbidden: bucket/key"),
        AzureRefusal(),
        FileNotFoundError("The specified bucket does not exist"),
    ],
)
def test_permission_and_space_fail_at_once_and_for_good(error, job, time):
    writer = job()
    failing(writer, error, calls=["write_parts"])
    with pytest.raises(DistributedError, match="the space and the permissions") as raised:
        writer.save(1)
    assert not raised.value.retryable and time.now == 0


def test_a_failed_save_is_removed_before_the_next_needs_its_space(job, root):
    writer = job()
    writer.upload(failed := writer.store.begin(1), {"state": "1"})
    writer.store.abandon(failed)
    writer.store.begin(2)
    assert not list(root.glob("*step-1*"))


def test_a_location_that_cannot_be_written_can_be_loaded(job):
    job().save(1)
    reader = job(run="another")
    failing(reader, PermissionError("Access Denied"), calls=["write"])
    assert reader.step() == 1
    with pytest.raises(DistributedError, match="Access Denied"):
        reader.save(2)


def test_a_job_that_may_not_delete_saves_and_is_not_waited_for(job, root, time, capsys):
    writer = job()
    failing(writer, PermissionError("Access Denied"), calls=["remove_tree", "remove"])
    for step in (1, 2, 3):
        writer.save(step)
    writer.store.lease.stop()
    writer.store.lease.renew()
    writer.store.close()
    assert (job().step(), steps_in(root), time.now) == (3, [1, 2, 3], 0)
    assert "could not be removed: Access Denied" in capsys.readouterr().err


def test_a_newer_format_is_refused_rather_than_trained_over(job, root):
    shutil.copytree(FORMAT_1, root)
    next(root.glob("*/manifest.json")).write_text('{"format": 2}')
    with pytest.raises(DistributedError, match=r"has format 2.*Upgrade"):
        job().step()


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["size", "sha256", "a", ".."]), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(
    st.binary()
    | st.builds(
        format.FORMAT.encode, step=JSON, files=JSON | st.just({}), metrics=JSON, tag=JSON, refers_to=JSON, keep=JSON
    )
)
def test_any_bytes_are_a_manifest_or_a_value_error(data):
    try:
        files = format.decode_manifest("uri", data).files
    except ValueError:
        return
    assert all(name != ".." and isinstance(file["size"], int) for name, file in files.items())


def test_ranks_that_ask_at_different_times_get_one_answer(job):
    earlier, retry = job(), job(attempt=1)
    earlier.save(1)
    commit = earlier.start_save(2)
    answers = QueryCache(retry.store, Keep())
    assert answers.resolve(LATEST, "first call")[0].folder.step == 1
    commit()
    assert (
        answers.resolve(LATEST, "first call")[0].folder.step
        == answers.resolve(LATEST, "one rank's second call")[0].folder.step
        == 1
    )
    answers.forget()
    assert answers.resolve(LATEST, "first call")[0].folder.step == 2


def test_a_failed_load_is_the_answer_for_all_ranks_and_the_next_call_tries_again(job):
    reader = job()
    reader.save(1)
    answers = QueryCache(reader.store, Keep())
    failing(reader, PermissionError(), calls=["read"], times=2)
    for _ in range(2):
        with pytest.raises(DistributedError, match="PermissionError"):
            answers.resolve(LATEST, "first call")
    assert answers.resolve(LATEST, "second call")[0].folder.step == 1


def test_a_job_can_poll_for_the_checkpoints_of_another_run(job):
    trainer, answers = job(), QueryCache(job(run="evaluation").store, Keep())
    assert answers.resolve(LATEST, "1") == []
    for step in (2, 3):
        trainer.save(step)
        assert answers.resolve(LATEST, str(step))[0].folder.step == step


@pytest.mark.parametrize("change", ["append", "rewrite", "create", "remove"])
def test_files_that_change_while_they_are_stored_are_refused(change, job, tmp_path):
    writer, source = job(), tmp_path / "source"
    source.mkdir()
    (source / "state").write_text("old")
    os.utime(source / "state", (1, 1))
    upload = Upload(source)
    if change == "remove":
        (source / "state").unlink()
    else:
        (source / ("late" if change == "create" else "state")).write_text("older" if change == "append" else "new")
    with pytest.raises(DistributedError, match=r"changed or appeared.*(state|late).*async_save"):
        upload.send(writer.storage, writer.store.begin(1), upload.files)
        upload.check_unchanged()


def test_changed_bytes_are_never_handed_out(job):
    writer = job()
    (writer.save(1) / "files" / "state").write_text("9")
    with pytest.raises(DistributedError, match="has changed since it was saved"):
        writer.read(writer.load())


def test_a_checkpoint_that_another_run_has_removed_says_so(job):
    trainer, reader = job(), job(run="evaluation")
    trainer.save(1)
    found = reader.load()
    trainer.save(2)
    trainer.save(3)
    with pytest.raises(DistributedError, match="most likely by another run"):
        reader.read(found)
    sees = partial(reader.store.sees, found.manifest)
    with pytest.raises(DistributedError, match="most likely by another run") as raised:
        confirm_visible(found, "host 1", sees, sees, reader.storage.clock)
    assert raised.value.retryable


def test_fifty_restarts_keep_one_copy_and_a_changed_copy_is_not_handed_out_again(job, tmp_path):
    writer, cache = job(), tmp_path / "cache"
    for restart in range(50):
        if restart % 2 == 0:
            writer.save(restart, {"state": "saved"})
        # A restart ends the rank, and with it its claim on the copy.
        path = Path(writer.download(writer.load(), "call", WholeCopies(cache, restart)))
        assert {file.name: file.read_text() for file in path.iterdir()} == {"state": "saved"}
        (path / ("state" if restart % 4 else "extra")).write_text("spoilt"[:5])
    assert [file for file in cache.rglob("state") if "copies" in file.parts] == [path / "state"]


def test_one_call_shares_a_copy_and_the_next_gets_it_only_unchanged(job, tmp_path):
    writer = job()
    writer.save(1)
    path = partial(writer.download, writer.load(), copies=WholeCopies(tmp_path / "cache", 0))
    first = path("1")
    assert path("2") == first
    (first / "state").write_text("9")
    assert path("2") == first
    assert (path("3") / "state").read_text() == "1"
    assert (first / "state").read_text() == "9"
