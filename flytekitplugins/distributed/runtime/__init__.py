"""Starts a job's ranks, watches them, and gives the job's one verdict. None of it knows Flyte.

``rank`` runs in the ranks. The fork server, the supervisor and the guard, in ``host``, are processes of their own.
All else runs in a task process, and ``coordinator`` only in host 0's.
"""
