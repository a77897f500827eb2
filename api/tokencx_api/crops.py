"""Pictures made from photos on request."""

from functools import partial

from tokencx_bank_store.crops import patch_box, small_jpeg
from tokencx_core import images
from tokencx_core.catalog import ModelSpec


def shrinking(data: bytes, side: int, max_pixels: int) -> tuple[int, partial[bytes]]:
    """The memory that it takes to make a small, upright JPEG of a photo, and the work itself."""
    header = images.probe(data, max_pixels=max_pixels, at_least=side)
    return header.decode_bytes, partial(_shrink, data, side, max_pixels)


def _shrink(data: bytes, side: int, max_pixels: int) -> bytes:
    return small_jpeg(images.decode(data, max_pixels=max_pixels, at_least=side).image, side)


def cut_crop(data: bytes, patch_id: int, spec: ModelSpec, max_pixels: int) -> bytes:
    """A JPEG of the patch's box."""
    image = images.decode(data, max_pixels=max_pixels).image
    crop = image.crop(patch_box(patch_id, spec, *image.size))
    return small_jpeg(crop, max(crop.size), quality=92)
