"""Saves and loads checkpoints of all ranks, in a store that every host can reach.

Host 0 runs the :class:`~.service.CheckpointService`, which makes every decision about the store. Each rank sends it
requests through a :class:`~.client.CheckpointClient`, writes to its host's disk, and downloads what it loads. Each
host's task process runs an :class:`~.uploader.Uploader`, which uploads what the host's ranks have written.

docs/internals/checkpoint-store.md has the protocol.
"""
