"""Running a job: one file per process role. Nothing here knows of Flyte."""
