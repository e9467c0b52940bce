"""What the two Flyte SDKs share of a task's call. ``sdk.py`` has all that each of them supplies."""
