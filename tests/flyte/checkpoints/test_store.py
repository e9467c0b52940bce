import json
import shutil
from pathlib import Path

import pytest
from flytekit import FlyteContextManager

from flytekitplugins.distributed import DistributedError
from flytekitplugins.distributed.flyte import folders
from flytekitplugins.distributed.flyte.checkpoints import Locations
from flytekitplugins.distributed.flyte.checkpoints.store import Store, Stored

#: Written by the first release. It must open in every later one.
FORMAT_1 = Path(__file__).with_name("format-1")


def store_at(root, **locations):
    return Store(Locations(str(root), **locations), FlyteContextManager.current_context().file_access)


def save(store, step, scratch):
    (scratch / "source").mkdir(exist_ok=True)
    (scratch / "source" / "state").write_text(str(step))
    uri = store.begin(step)
    store.upload(uri, scratch / "source", ["state"])
    store.commit(Stored(uri, step, folders.list_files(scratch / "source")))
    return Path(uri)


def test_format_1_opens_whole(tmp_path):
    pointer = tmp_path / "checkpoints.json"
    pointer.write_text(json.dumps({"format": 1, "root": str(FORMAT_1)}))
    store = store_at(tmp_path / "new", earlier_pointers=(str(tmp_path / "never-ran.json"), str(pointer)))
    store.download(store.newest(), tmp_path / "out")
    assert store.newest().step == 40
    assert [(tmp_path / "out" / name).read_text() for name in ("state.txt", "inner/1.txt")] == ["weights\n", "shard\n"]


def test_the_two_last_saved_are_kept_whatever_their_steps_and_nothing_else_is_touched(tmp_path):
    root = tmp_path / "root [a]"
    store = store_at(root)
    assert store.newest() is None
    save(store, 900, tmp_path)
    (root / "notes.txt").touch()
    store.upload(store.begin(901), tmp_path / "source", ["state"])
    assert store.newest().step == 900

    kept = [save(store, step, tmp_path) for step in (1000, 5)]
    assert sorted(root.iterdir()) == [*kept, root / "notes.txt"]
    assert store.newest().step == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "files" / "state").unlink(),
        lambda folder: (folder / "files" / "state").write_text(""),
        lambda folder: (folder / "manifest.json").write_text('{"format": 1, "st'),
        lambda folder: (folder / "manifest.json").write_text("[]"),
        lambda folder: (folder / "manifest.json").write_text('{"format": 1, "step": 2, "files": {"../x": {}}}'),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_aloud(damage, tmp_path, capsys):
    store = store_at(tmp_path / "root")
    save(store, 1, tmp_path)
    damage(save(store, 2, tmp_path))
    assert store.newest().step == 1
    assert "damaged checkpoint" in capsys.readouterr().err


def test_changed_bytes_are_never_handed_out(tmp_path):
    store = store_at(tmp_path / "root")
    (save(store, 1, tmp_path) / "files" / "state").write_text("9")
    with pytest.raises(DistributedError, match="has changed since it was saved"):
        store.download(store.newest(), tmp_path / "out")


def test_a_newer_format_is_refused_rather_than_trained_over(tmp_path):
    root = shutil.copytree(FORMAT_1, tmp_path / "root")
    next(root.glob("*/manifest.json")).write_text('{"format": 2}')
    with pytest.raises(DistributedError, match=r"has format 2.*Upgrade"):
        store_at(root).newest()
