"""Access to files in a folder or an object store, for checkpoints, outputs, logs and the job's record."""
