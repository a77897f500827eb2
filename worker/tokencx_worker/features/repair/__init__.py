"""Repair: a copy of a model that relies less on a shortcut, judged on real held-out photos."""
