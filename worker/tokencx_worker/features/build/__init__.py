"""Building a bank of concepts from photos, and finding a bank's exemplars in other photos."""
