"""The code that runs in each rank's process, before, beside and after the user's function."""
