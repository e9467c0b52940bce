"""The messages that a job's processes exchange, and their transport over sockets."""
