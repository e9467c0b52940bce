"""The errors that the plugin raises itself. An exception of the task's own keeps its type."""


class DistributedError(Exception):
    """A distributed job failed. ``retryable`` says whether another attempt may succeed."""

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class ClusterError(DistributedError):
    """The cluster could not be read, has another shape than the task asks for, or lost a host."""


class RankError(DistributedError):
    """A rank failed with no exception that can be raised here: it was killed, crashed or left early."""


class HangError(DistributedError):
    """The ranks are in a deadlock, one did not come to a collective, or none reported within ``hang_timeout``."""


class PeerError(DistributedError):
    """Another rank failed in something that all ranks do together. It is never the job's cause, and is not exported."""


class DamagedCheckpoint(DistributedError):
    """The stored bytes of ``file`` in the checkpoint at ``uri`` are not those that were saved. It is not exported."""

    #: Whether ranks that start again would get the checkpoint before it, so that this costs none of ``max_restarts``.
    needs_restart = False

    def __init__(self, message: str, uri: str = "", file: str = "") -> None:
        super().__init__(message, retryable=True)
        self.uri, self.file = uri, file
