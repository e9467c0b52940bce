"""The ways in which an agent gets its host's ranks started."""
