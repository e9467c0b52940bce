"""Saves and loads checkpoints of all ranks, in a store that every host can reach.

Host 0 runs the :class:`~.service.CheckpointService`, which makes every decision about the store. Each rank sends it
requests through a :class:`~.client.CheckpointClient`, and reads and writes its host's disk. Each host's task
process moves the files between that disk and the store, with an :class:`~.uploader.Uploader` and a
:class:`~.downloader.Downloader`.

docs/internals/checkpoint-store.md has the protocol.
"""
