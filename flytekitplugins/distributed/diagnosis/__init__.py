"""Pure functions that find the root cause of a failure, decide whether to retry, and give advice."""
