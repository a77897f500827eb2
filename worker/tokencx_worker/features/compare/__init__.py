"""Comparisons: whether a candidate model is better than a baseline, and sheds its shortcuts.

`run` audits both models, and pairs their own predictions on held-out `photos`. `accuracy` tests the
differences, `findings` follows the baseline's findings to the candidate, and `verdict` concludes.
"""
