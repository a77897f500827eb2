"""Evaluations, concept tests and tokens, each with its report. No other part imports them."""
