"""Benchmarks of how correct the results are on real photos."""
