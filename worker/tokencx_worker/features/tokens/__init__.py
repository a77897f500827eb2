"""CORTEX (Yang and others, arXiv 2506.00698): which discrete tokens carry a concept."""
