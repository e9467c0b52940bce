"""The Flyte task: its state on the way into a rank, and results and errors on the way back."""
