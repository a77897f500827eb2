"""Tuning a model so that it no longer leans on chosen concepts."""
