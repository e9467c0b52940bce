"""Runs a distributed task's call, for flytekit and Flyte 2 alike. ``sdk.py`` lists what each SDK must supply."""
