"""The adapter for flytekit (Flyte 1). It passes a task's context and inputs to the ranks, and returns the result."""
