"""The photos of an evaluation, and what people marked in them."""
