"""Checkpoints of all ranks, in a store that is the only thing the hosts share. docs/checkpoints.md has the rules.

Host 0's task process runs the :class:`~.service.CheckpointService`, which makes every decision about the store. The
ranks ask it through :class:`~.ranks.Checkpoints`, write to their host's disk, and download what they load. Each host's
task process runs an :class:`~.uploader.Uploader`, which stores what its ranks have written.
"""
