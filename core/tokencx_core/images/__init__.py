"""Image files in, upright sRGB photos out, however they were saved."""

from tokencx_core.images.decoding import Header, Photo, decode, model_input, probe
from tokencx_core.images.files import find_photos, read_photo

__all__ = [
    "Header",
    "Photo",
    "decode",
    "find_photos",
    "model_input",
    "probe",
    "read_photo",
]
