"""Suggested names for a bank's concepts, and their search by text, through SigLIP."""
