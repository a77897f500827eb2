"""Paths that trade float32 for speed. `checked.py` holds each to the plain engine before use."""
