"""What outlives a job's hosts besides its checkpoints: their logs, and each attempt's curves and times."""
