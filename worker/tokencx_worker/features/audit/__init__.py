"""Finding the shortcuts that a model leans on, and repairing it."""
