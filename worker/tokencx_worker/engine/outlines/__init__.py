"""From a coarse map to the outline of the object under it."""
