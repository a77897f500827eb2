"""Runs a stored job of any kind in a child process."""
