"""The long-running tasks. Each takes a model, photos and options, and reports its progress."""
