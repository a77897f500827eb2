"""Concept banks on disk. Never imports torch."""
