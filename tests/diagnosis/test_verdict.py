import itertools
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from flytekitplugins.distributed.diagnosis import faults, stacks
from flytekitplugins.distributed.diagnosis.exceptions import capture, of_exit
from flytekitplugins.distributed.diagnosis.faults import Fault, Kind
from flytekitplugins.distributed.diagnosis.verdict import decide


def fault(kind, rank):
    return Fault(kind=kind, summary=kind.name, rank=rank, host=f"host-{rank // 2}")


def test_the_most_telling_kind_wins_in_any_order_and_then_the_first_to_arrive():
    order = [Kind.CLUSTER, Kind.KILLED, Kind.RAISED, Kind.HUNG, Kind.COLLECTIVE]
    for best in range(len(order)):
        some = [fault(kind, rank) for rank, kind in enumerate(order)][best:]
        assert {decide(shuffled).cause.rank for shuffled in itertools.permutations(some)} == {best}
    assert decide([fault(Kind.RAISED, 3), fault(Kind.RAISED, 0)]).cause.rank == 3


def test_ranks_that_failed_because_of_it_take_one_line():
    verdict = decide([fault(Kind.KILLED, 3), *(fault(Kind.COLLECTIVE, rank) for rank in range(512) if rank != 3)])
    assert verdict.text == "rank 3 on host-1 KILLED\nAlso failed, after it or because of it: ranks 0-2, 4-511."


def test_ranks_that_leave_after_a_stop_signal_are_not_said_to_have_failed():
    stop = replace(faults.of_stop(), rank=0, host="a")
    leavers = [replace(capture(SystemExit(143)), rank=1, host="a"), replace(of_exit(-15), rank=2, host="b")]
    assert decide([stop, *leavers]).text == stop.headline
    assert "because of it: rank 3." in decide([stop, *leavers, replace(capture(OSError()), rank=3, host="b")]).text


def test_the_text_fits_flytes_limit_and_keeps_both_ends():
    verdict = decide([replace(capture(ValueError("start" + "\U0001f600\udcff" * 10**6 + "end")), rank=0, host="a")])
    assert len(verdict.text.encode()) < 40 * 1024
    assert verdict.text.startswith("rank 0 on a raised ValueError: start") and verdict.text.endswith("end")


def test_signals_are_named_with_a_hint():
    assert "/dev/shm" in of_exit(-7).summary
    assert (of_exit(-9).exit_code, of_exit(0).exit_code, of_exit(3).exit_code) == (137, 1, 3)
    assert of_exit(-15).retryable


@settings(derandomize=True)
@given(st.text(), st.text("ab ]:", min_size=1).map(lambda text: f"x{text}"), st.lists(st.text("ab #:")))
def test_the_last_reason_for_an_abort_is_found_whatever_is_printed_around_it(before, reason, after):
    fault = of_exit(-6, "", "\n".join([before, "  what():  an earlier one", f"  what():  [Rank 3] {reason}", *after]))
    assert (fault.kind, fault.summary) == (Kind.KILLED, f"was killed by SIGABRT: {reason}")


def test_a_deep_stack_keeps_the_users_frames_at_its_outer_end():
    text = stacks.format_stack([("train.py", 1, "train"), *[("module.py", n, "forward") for n in range(200)]])
    assert text.startswith('  File "train.py"') and "141 frames" in text and text.endswith("line 199, in forward")


@settings(derandomize=True)
@given(st.lists(st.tuples(st.text("ab/. é", min_size=1), st.integers(0, 10**6), st.text("fg_<>", min_size=1))))
def test_faulthandlers_dump_gives_the_main_threads_frames(frames):
    main = "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in reversed(frames))
    other = 'Thread 0x01 (most recent call first):\n  File "other.py", line 1 in wait\n\n'
    assert stacks.parse_faulthandler(f"{other}Current thread 0x02 (most recent call first):\n{main}") == frames
