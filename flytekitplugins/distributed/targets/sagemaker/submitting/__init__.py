"""What runs where a job is submitted: at registration, in Flyte's connector, or on a laptop."""
