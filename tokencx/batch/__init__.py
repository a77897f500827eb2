"""Explains many photos, here or through a server, and writes the results."""
