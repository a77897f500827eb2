"""PLACE: non-negative concepts from a ViT's patch tokens, with no label and no gradient."""
