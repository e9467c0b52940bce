"""From the cause of a failure to what the job does next."""

from enum import Enum, auto

from .faults import Fault, Kind


class Recovery(Enum):
    """What the coordinator does when its ranks have failed."""

    FINISH = auto()
    #: Start the ranks again, which spends one of ``max_restarts``.
    RESTART = auto()
    #: Start them again at no cost, because they were ended only to admit a host or to pass over a damaged checkpoint.
    REGROUP = auto()


def recovery(cause: Fault, *, restarts_left: int, is_stopping: bool, has_enough_hosts: bool) -> Recovery:
    """``is_stopping`` is whether a host that the job cannot do without has had a stop signal."""
    if is_stopping or cause.kind is Kind.INTERNAL or not cause.restartable:
        return Recovery.FINISH
    if cause.kind is Kind.RETIRED or (cause.needs_restart and has_enough_hosts):
        return Recovery.REGROUP
    never_started = cause.kind is Kind.CLUSTER and cause.host is None
    return Recovery.RESTART if restarts_left and has_enough_hosts and not never_started else Recovery.FINISH
