"""The information extractor: a classifier from token grids to concepts."""
