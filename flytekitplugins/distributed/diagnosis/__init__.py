"""What went wrong: pure functions from events to a cause, a retry decision and advice."""
