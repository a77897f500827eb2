"""The copy of a photo in which the worker finds outlines."""

import numpy as np
from PIL import Image

from tokencx_core.images.decoding import Photo
from tokencx_core.tasks import MAX_OUTLINE_SIDE, OUTLINE_PIXELS, Pixels


def outline_input(photo: Photo) -> Pixels:
    """All of the photo in its own proportions, and never enlarged: [height, width, 3]."""
    width, height = photo.image.size
    scale = min(1, (OUTLINE_PIXELS / width / height) ** 0.5, MAX_OUTLINE_SIDE / max(width, height))
    size = max(int(width * scale), 1), max(int(height * scale), 1)
    return np.array(photo.image.resize(size, Image.Resampling.BILINEAR))
