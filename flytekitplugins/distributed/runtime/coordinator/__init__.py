"""The job's decisions. All of this runs on the event loop of host 0's task process."""
