"""What every long feature needs around a model: batches of photos, a cache, and progress."""
