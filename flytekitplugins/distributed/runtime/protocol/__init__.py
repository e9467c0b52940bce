"""What the processes of a job say to each other, and how it travels."""
