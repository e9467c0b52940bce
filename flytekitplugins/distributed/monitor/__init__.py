"""What people see of a running job: its output, its status line and its HTML page. Nothing here knows of Flyte."""
