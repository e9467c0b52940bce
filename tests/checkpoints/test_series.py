"""Each name that a trainer's callback has is a series of checkpoints of its own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed import DistributedError, Keep
from flytekitplugins.distributed.checkpoints.format import Writer, folders_among
from tests.checkpoints.jobs import Job, steps_in


@settings(derandomize=True, max_examples=200)
@given(st.none() | st.text(min_size=1, max_size=20) | st.from_regex(r"[-=%/.0-9a-f]{1,20}", fullmatch=True))
def test_any_name_comes_back_from_its_folder(series):
    name = Writer("root", 3, "0123abcd").folder(2, 17, series).name
    [folder] = folders_among("root", [name])
    assert (folder.series, folder.step, folder.writer) == (series, 17, Writer("root", 3, "0123abcd"))
    assert name.isascii() and not set(name) & set("/%+ ")


def test_each_series_has_its_own_newest_best_and_retention_also_in_a_retry(tmp_path):
    keep, root = Keep(last=1, best="loss", mode="min"), tmp_path / "root"
    first = Job(root, tmp_path, keep=keep)
    for series, base in (("a", 10), (None, 20), ("b", 30)):
        for step, loss in ((1, 5), (2, base), (3, 40)):
            first.save(base + step, series=series, metrics={"loss": loss if series != "b" else -step % 3})
    first.store.close()
    assert steps_in(root) == [11, 13, 21, 23, 33]

    retry = Job(root, tmp_path, attempt=1, keep=keep)
    assert [retry.step("latest", None, series) for series in ("a", None, "b", "c")] == [13, 23, 33, None]
    assert [retry.step("best", None, series) for series in ("a", None, "b", "c")] == [11, 21, 33, None]
    assert retry.step("step", 11) is None
    retry.save(14, series="a", metrics={"loss": 0})
    assert steps_in(root) == [14, 21, 23, 33]
    assert retry.step("latest", None, "b") == 33 and not retry.warnings


def test_a_series_whose_checkpoints_are_all_damaged_does_not_start_afresh(tmp_path):
    job = Job(tmp_path / "root", tmp_path)
    (job.save(1, series="a") / "manifest.json").write_text("cut off")
    job.save(2, series="b")
    job.store.close()
    retry = Job(tmp_path / "root", tmp_path, attempt=1)
    with pytest.raises(DistributedError, match="Every checkpoint is damaged"):
        retry.load("latest", None, "a")
    assert [retry.step("latest", None, series) for series in ("b", "c")] == [2, None]
