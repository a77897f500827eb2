"""Trials of a deployment, with real processes and a real Redis. See docs/results.md."""
