import builtins
import enum
import json
import subprocess
import sys
import traceback
from dataclasses import asdict, replace

import msgspec
import pytest
from flytekit.exceptions.user import FlyteRecoverableException

from flytekitplugins.distributed import DistributedError, RankError
from flytekitplugins.distributed.diagnosis.exceptions import capture
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.diagnosis.verdict import decide
from flytekitplugins.distributed.runtime.protocol.framing import decode, encode
from flytekitplugins.distributed.runtime.protocol.messages import Failed


class Picky(Exception):
    def __init__(self, step, *, loss):
        super().__init__(f"step {step} has loss {loss}")
        self.step = step


class Mute(Exception):
    def __str__(self):
        raise RuntimeError


def captured(error):
    try:
        raise error
    except BaseException as raised:
        return capture(raised)


def travelled(error, **changes):
    fault = json.loads(json.dumps(asdict(captured(error))))
    fault["exception"].update(changes)
    return decide([msgspec.convert({**fault, "rank": 3, "host": "b"}, Fault)]).to_exception()


@pytest.mark.parametrize(
    "error",
    [
        ValueError("bad"),
        ValueError(),
        ValueError(object(), b"bytes"),
        KeyError("name"),
        FileNotFoundError(2, "No such file", "data.csv"),
        ModuleNotFoundError("No module named 'x'", name="x"),
        json.JSONDecodeError("Expecting value", "{", 1),
        subprocess.CalledProcessError(2, ["ls"]),
        FlyteRecoverableException("later"),
        Picky(3, loss=0.5),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_and_its_text(error):
    again = travelled(error)
    assert type(again) is type(error)
    assert str(error) in str(again)
    assert again.__traceback__.tb_frame.f_code.co_name == "captured"


def test_it_keeps_its_arguments_and_attributes():
    assert [travelled(KeyError(key)).args for key in ("name", 2)] == [("name",), (2,)]
    assert travelled(Picky(3, loss=0.5)).step == 3
    missing = travelled(FileNotFoundError(2, "No such file", "data.csv"))
    assert (missing.errno, missing.filename) == (2, "data.csv")


@pytest.mark.parametrize(("module", "name"), [("this", "Error"), ("os", "system"), ("builtins", "SystemExit")])
def test_only_an_imported_exception_class_is_rebuilt_and_the_rest_stay_retryable(module, name, capsys):
    error = travelled(FlyteRecoverableException("echo hello"), classes=[[module, name], ["builtins", "Exception"]])
    assert type(error) is RankError and error.retryable
    assert str(error).startswith("rank 3 on b raised FlyteRecoverableException")
    assert capsys.readouterr().out == ""


def make_unusual(what):
    class NotYet(FlyteRecoverableException):
        pass

    if what == "group":
        return builtins.ExceptionGroup("two batches", [ValueError("no label"), NotYet("no file")])
    return NotYet("no file") if what == "local class" else ValueError("the batch: " + "x" * 3_000_000)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has neither groups nor notes")
@pytest.mark.parametrize(
    ("what", "kind", "words"),
    [
        ("group", "ExceptionGroup", "ValueError: no label"),
        ("local class", "FlyteRecoverableException", "NotYet was raised by rank 3"),
        ("3 MB", "ValueError", "the batch: xxx"),
    ],
)
def test_it_takes_a_small_message_comes_as_its_type_or_the_nearest_base_and_names_its_rank(what, kind, words):
    message = encode(Failed(captured(make_unusual(what))))
    verdict = decide([replace(decode(message, Failed).fault, rank=3, host="b")])
    again = verdict.to_exception()

    shown = "".join(traceback.format_exception(again))
    assert len(message) < 300_000 and type(again).__name__ == kind
    assert words in shown and "rank 3 on b" in shown
    assert verdict.cause.retryable is (what == "local class")


def test_arguments_of_any_class_fit_in_a_message():
    error = ValueError(enum.IntEnum("Level", "LOW").LOW, type("Name", (str,), {})("loss"))
    assert decode(encode(Failed(captured(error))), Failed).fault.exception["args"] == [1, "loss"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no groups")
def test_a_group_is_retried_or_put_down_to_a_peer_only_if_all_its_members_would_be():
    def of_group(*members):
        fault = captured(builtins.ExceptionGroup("workers", [builtins.ExceptionGroup("inner", members)]))
        return fault.kind, fault.retryable

    assert of_group(FlyteRecoverableException("later"), FlyteRecoverableException("soon")) == (Kind.RAISED, True)
    assert of_group(GLOO, GLOO) == (Kind.COLLECTIVE, True)
    assert of_group(GLOO, ValueError()) == of_group(FlyteRecoverableException(""), ValueError()) == (Kind.RAISED, False)


def test_an_exception_that_cannot_be_shown_still_names_its_rank():
    assert str(travelled(Mute())).startswith("rank 3 on b raised Mute")


def chained(cause):
    error = ValueError("the step failed")
    error.__cause__ = cause
    return error


GLOO = RuntimeError("[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4")


@pytest.mark.parametrize(
    ("error", "kind", "retryable"),
    [
        (GLOO, Kind.COLLECTIVE, True),
        (chained(GLOO), Kind.COLLECTIVE, True),
        (RuntimeError("NCCL error in: ProcessGroupNCCL.cpp:1970, remote process exited"), Kind.COLLECTIVE, True),
        (RuntimeError("ProcessGroupGloo::allreduce: invalid tensor size"), Kind.RAISED, False),
        (ConnectionResetError(104, "Connection reset by peer"), Kind.RAISED, False),
        (DistributedError("later", retryable=True), Kind.RAISED, True),
        (KeyboardInterrupt(), Kind.RAISED, False),
    ],
)
def test_a_peers_error_is_told_from_the_ranks_own(error, kind, retryable):
    fault = captured(error)
    assert (fault.kind, fault.retryable) == (kind, retryable)
