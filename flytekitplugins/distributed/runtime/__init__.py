"""Starts and monitors a job's ranks, and decides whether the job has succeeded. Nothing here depends on Flyte.

``rank`` runs in the ranks. The fork server, the supervisor and the guard, in ``host``, are separate processes.
Everything else runs in each host's task process, and ``coordinator`` only on host 0.
"""
