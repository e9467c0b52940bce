"""The errors that the plugin raises itself. An exception from the task's own code keeps its type."""


class DistributedError(Exception):
    """A distributed job failed, or the plugin was used wrongly. This is the base class of the plugin's errors.

    The base class itself is raised for a stop signal, for example, and for a checkpoint that cannot be stored.

    Attributes:
        retryable: Whether another attempt may succeed. Flyte retries the task only if it is true.
    """

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class ClusterError(DistributedError):
    """The cluster could not be detected, does not have the shape that the task asks for, or is missing a host.

    A host is missing if it does not join within ``join_timeout``, or is killed, frozen or cut off later.
    """


class RankError(DistributedError):
    """A rank was killed, crashed, or exited before its function returned.

    It also stands in for a rank's exception if the caller has imported neither the exception's class nor a base class
    other than ``Exception``.
    """


class HangError(DistributedError):
    """The ranks deadlocked, a rank never entered a collective, or no rank called ``report()`` in ``hang_timeout``.

    The message has the unfinished collectives and the ranks' Python stacks.
    """


class PeerError(DistributedError):
    """Another rank failed during a joint operation, such as a save. This error is never blamed for a job's failure."""


class DamagedCheckpoint(DistributedError):
    """The stored bytes of ``file``, in the checkpoint at ``uri``, differ from the bytes that were saved."""

    #: Whether all ranks should restart and resume from the previous checkpoint, without spending ``max_restarts``.
    needs_restart = False

    def __init__(self, message: str, uri: str = "", file: str = "") -> None:
        super().__init__(message, retryable=True)
        self.uri, self.file = uri, file
