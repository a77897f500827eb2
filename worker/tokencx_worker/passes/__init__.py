"""From a folder of photos to batches, and what is reported on the way."""
