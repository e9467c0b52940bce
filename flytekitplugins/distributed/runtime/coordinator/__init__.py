"""The coordinator, which runs on host 0 and decides when the job's ranks start, restart, stop and have failed."""
