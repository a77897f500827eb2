"""`tokencx evaluate`: how far each method's maps can be trusted on a model and its photos."""
