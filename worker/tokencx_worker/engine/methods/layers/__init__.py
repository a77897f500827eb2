"""Methods that read the layers inside the network."""
