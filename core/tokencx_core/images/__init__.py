"""Image files in, upright sRGB photos out, however they were saved."""

from tokencx_core.images.decoding import Header, Photo, decode, model_input, probe
from tokencx_core.images.files import read_photo
from tokencx_core.images.outlining import outline_input

__all__ = [
    "Header",
    "Photo",
    "decode",
    "model_input",
    "outline_input",
    "probe",
    "read_photo",
]
