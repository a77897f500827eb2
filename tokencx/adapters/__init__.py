"""Adapters for tools that call Python. Each needs its tool, which is an extra."""
