"""Methods that read the gradient at the pixels."""
