"""Honest estimates from features: near-duplicates, folds that respect them, and linear heads."""
