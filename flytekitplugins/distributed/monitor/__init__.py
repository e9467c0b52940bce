"""Shows and records a running job: its output, its status line and the data for its deck. Nothing here uses Flyte."""
