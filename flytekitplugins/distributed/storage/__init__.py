"""Files in a folder or an object store. Checkpoints, outputs, logs and records all go through here."""
