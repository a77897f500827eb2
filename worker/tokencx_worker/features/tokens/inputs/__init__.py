"""The token file, and the ways from photos to one."""
