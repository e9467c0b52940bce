"""What runs in a rank's process, around the user's function."""
