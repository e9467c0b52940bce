"""What a host of a registered task may do to its attempt's output prefix, as one decision with no effects.

The first pod to exit with 0 ends a PyTorchJob, and Flyte then believes whatever is in the prefix: an error file if
there is one, and otherwise success. Any other exit code only gets the container or the pod started again. A JobSet
waits for all pods to exit with 0, and any other code fails it with no file being read. So:

1. A host exits with 0 only once a result or an error is stored, or the task has raised IgnoreOutputs. One whose job may
   go on without it stores nothing.
2. The first error of a run stands. Host 0 stores the verdict, and another host does so only if its turn comes and none
   is there.
3. Only host 0 removes anything, and only when every host has joined. No pod can have ended the job then, so what is
   there is left from before a suspension or a spot restart. Until then a job does not start beside an error.
4. A host that finds no error, and a whole result of this or an earlier attempt, ends with that result.
"""

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True)
class Stored:
    """What a task process has found in the output prefix."""

    result: bool = False
    error: bool = False


@dataclass(frozen=True)
class Arriving:
    """The task process has just started. Its pod may be new, re-created or restarted; it cannot tell which."""

    earlier_result: bool


@dataclass(frozen=True)
class Gathered:
    """On host 0: enough hosts have joined to start the ranks."""

    everyone: bool


@dataclass(frozen=True)
class Leaving:
    """The task process has a verdict, or has lost host 0."""

    job_may_go_on: bool
    has_turn: bool
    #: The stored error is known to be from before a spot restart, and this host's verdict says more than a stop.
    supersedes_error: bool = False


class Step(Enum):
    """What a task process does next about the output prefix."""

    JOIN = auto()
    #: Copy the earlier attempt's result, and exit with 0.
    ADOPT = auto()
    START = auto()
    CLEAR_AND_START = auto()
    WAIT = auto()
    #: Store the verdict, and exit with 0.
    STORE = auto()
    #: Exit with 0, which ends the job.
    END_JOB = auto()
    #: Exit with another code, which leaves the job to the other hosts or to this one's replacement.
    STEP_ASIDE = auto()


def next_step(situation: Arriving | Gathered | Leaving, stored: Stored) -> Step:
    has_ending = stored.result or stored.error
    match situation:
        case Arriving() if stored.error:
            return Step.JOIN
        case Arriving() if stored.result:
            return Step.END_JOB
        case Arriving(earlier_result=earlier_result):
            return Step.ADOPT if earlier_result else Step.JOIN
        case Gathered() if not has_ending:
            return Step.START
        case Gathered(everyone=everyone):
            return Step.CLEAR_AND_START if everyone else Step.WAIT
        case Leaving(job_may_go_on=True):
            return Step.STEP_ASIDE
        case Leaving(supersedes_error=True, has_turn=True) if not stored.result:
            return Step.STORE
        case Leaving() if has_ending:
            return Step.END_JOB
    return Step.STORE if situation.has_turn else Step.WAIT
