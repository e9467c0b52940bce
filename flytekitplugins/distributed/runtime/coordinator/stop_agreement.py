"""How all ranks come to stop at the same call of ``should_stop()``, although they hear of the signal at other calls."""

from collections.abc import Set


class StopAgreement:
    """Collects, in the coordinator, how often each rank had called ``should_stop()`` when it heard of the stop.

    A rank that has heard blocks in its next call until the agreed call is known. So no rank is past the highest count,
    and the call after that one is still to come for all of them.
    """

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.counts: dict[int, int] = {}

    def agreed_call(self, failed_ranks: Set[int]) -> int | None:
        """``None`` until every rank has answered or failed."""
        if len(self.counts) + len(failed_ranks) < self._world_size:
            return None  # Spares a large job the union below at every message.
        if len(self.counts.keys() | failed_ranks) < self._world_size:
            return None
        return max(self.counts.values(), default=0) + 1
