"""Starts, monitors and ends the ranks on one host."""
