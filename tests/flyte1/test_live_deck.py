import threading
from contextlib import contextmanager
from pathlib import Path

import boto3
import pytest
from flytekit import Deck, FlyteContextManager, current_context
from flytekit.configuration import DataConfig, S3Config
from flytekit.core.context_manager import ExecutionState
from flytekit.core.data_persistence import FileAccessProvider
from moto.server import ThreadedMotoServer

from flytekitplugins.distributed.flyte1.task_process import live_deck
from flytekitplugins.distributed.limits import LIMITS
from flytekitplugins.distributed.monitor.history import History
from flytekitplugins.distributed.task import deck as live
from tests.rigs.processes import wait_until


@pytest.fixture(autouse=True)
def quick_refresh(monkeypatch):
    monkeypatch.setattr(live, "REFRESH_SECONDS", 0.01)


@contextmanager
def task_context(folder, output_prefix=None, endpoint=None):
    """As flytekit has it around ``execute``: of a registered task if there is an output prefix, else of a local one."""
    ctx = FlyteContextManager.current_context()
    params = ctx.user_space_params.builder()
    params.decks, params.output_metadata_prefix = [], output_prefix
    mode = ExecutionState.Mode.TASK_EXECUTION if output_prefix else ExecutionState.Mode.LOCAL_TASK_EXECUTION
    state = ctx.execution_state.with_params(mode=mode, user_space_params=params.build())
    files = FileAccessProvider(folder / "sandbox", str(folder / "raw"), DataConfig(s3=S3Config(endpoint=endpoint)))
    with FlyteContextManager.with_context(ctx.with_execution_state(state).with_file_access(files)):
        yield


def holds(path, text):
    return path.exists() and text in path.read_text()


def test_a_local_run_names_one_file_once_and_keeps_it_fresh_through_a_failure(tmp_path, capsys):
    history = History()
    with task_context(tmp_path), pytest.raises(KeyError), live_deck(history, "train"):
        path = Path(capsys.readouterr().err.partition("The deck of train is at file://")[2].strip())
        for line in ("first line", "second line"):
            history.printed(0, [line])
            wait_until(lambda line=line: holds(path, line), "the next write")
        Deck("Mine", "a rank's own deck")
        raise KeyError
    assert holds(path, "a rank's own deck")
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert capsys.readouterr().err == ""


def test_the_tab_comes_first_and_replaces_an_earlier_tasks(tmp_path):
    with task_context(tmp_path):
        Deck("Mine")
        for name in ("earlier", "later"):
            with live_deck(History(), name):
                pass
        decks = current_context().decks
    assert [deck.name for deck in decks] == ["Distributed", "Mine"]
    assert "<h1>later" in decks[0].html


def test_a_registered_task_uploads_a_page_that_browsers_show(tmp_path):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        s3 = boto3.client("s3", endpoint_url=endpoint)
        s3.create_bucket(Bucket="decks")
        history = History()
        with task_context(tmp_path, "s3://decks/n0/0", endpoint), live_deck(history, "train"):
            wait_until(lambda: s3.list_objects_v2(Bucket="decks")["KeyCount"], "the next write")
            history.failed(0, 1, "the cause")
        stored = s3.get_object(Bucket="decks", Key="n0/0/deck.html")
        assert stored["ContentType"] == "text/html"
        assert b"the cause" in stored["Body"].read()
    finally:
        server.stop()


def test_a_failing_store_warns_once_and_is_tried_again(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(live.logger, "warning", lambda text, *values: warnings.append(text % values))
    blocker = tmp_path / "outputs"
    blocker.write_text("a file where the folder should be")
    with task_context(tmp_path, str(blocker / "0")), live_deck(History(), "train"):
        wait_until(lambda: warnings, "the next write")
        blocker.unlink()
        wait_until(lambda: holds(blocker / "0" / "deck.html", "<h1>train"), "the next write")
    (warning,) = warnings
    assert str(blocker) in warning


def test_a_write_that_never_ends_does_not_hold_the_task(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "deck", 0.01)
    entered, released = threading.Event(), threading.Event()
    waits = []

    class Stuck(Deck):
        @property
        def html(self):
            entered.set()
            waits.append(released.wait(120))
            return ""

    with task_context(tmp_path):
        Stuck("Stuck")
        with live_deck(History(), "train"):
            assert entered.wait(120)
    assert waits == []
    released.set()
