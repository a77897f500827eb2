"""What the API and the workers agree on in Redis: the keys, the scripts and the bytes."""
