"""What the adapters for flytekit and for Flyte 2 share: all of a task's call but what touches their SDK."""
