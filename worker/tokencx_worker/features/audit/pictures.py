"""An audit's pictures: the model's view, with some patches outlined and the rest dimmed."""

import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from scipy import ndimage

from tokencx_core.exports.pictures import fit
from tokencx_core.schemas.audit import PICTURES, Example
from tokencx_core.tasks import Pixels
from tokencx_worker.features.audit.pasting import Mask, in_pixels
from tokencx_worker.features.audit.predictions import Predictions
from tokencx_worker.features.audit.survey import Survey, Surveyed

_SIDE = 224
_CROP_SIDE = 160
_LEAST_CROP = 0.4  # of the photo's shorter side


@dataclass(frozen=True)
class Album:
    """Collects an audit's pictures. Each method returns a path in the audit's folder."""

    survey: Survey
    pictures: dict[str, bytes] = field(default_factory=dict)

    def photo(self, photo: Surveyed) -> str:
        return self._add(f"photo-{photo.index}", outlined(self.survey.pixels(photo)))

    def error(self, photo: Surveyed, patches: Mask | None) -> str:
        return self._add(f"error-{photo.index}", outlined(self.survey.pixels(photo), patches))

    def crop(self, name: str, photo: Surveyed, patches: Mask) -> str:
        return self._add(name, crop(self.survey.pixels(photo), patches))

    def example(self, photo: Surveyed, predictions: Predictions) -> Example:
        """Return the photo's record, with its picture and its held-out prediction."""
        labels, class_id = self.survey.labels, photo.entry.class_id
        return Example(
            path=photo.name,
            label=None if class_id is None else labels[class_id],
            predicted=labels[predictions.predicted[photo.row]],
            picture=self.photo(photo),
        )

    def _add(self, name: str, jpeg: bytes) -> str:
        self.pictures[path := f"{PICTURES}/{name}.jpg"] = jpeg
        return path


def outlined(pixels: Pixels, patches: Mask | None = None) -> bytes:
    """Return the whole photo as a JPEG."""
    patches = np.zeros((1, 1), bool) if patches is None else patches
    photo = Image.fromarray(pixels)
    return _jpeg(photo, patches, (0, 0, *photo.size), fit(*photo.size, _SIDE))


def crop(pixels: Pixels, patches: Mask) -> bytes:
    """A square around the patches, as a JPEG."""
    if not patches.any():
        return outlined(pixels, patches)
    size = np.array(pixels.shape[1::-1])
    places = np.argwhere(in_pixels(patches, pixels))[:, ::-1]
    start, end = places.min(axis=0), places.max(axis=0) + 1
    side = np.clip(1.4 * (end - start).max(), _LEAST_CROP * size.min(), size.min())
    left, top = np.clip((start + end - side) / 2, 0, size - side).astype(int).tolist()
    box = left, top, left + int(side), top + int(side)
    return _jpeg(Image.fromarray(pixels), patches, box, (_CROP_SIDE, _CROP_SIDE))


def _jpeg(
    photo: Image.Image, patches: Mask, box: tuple[int, int, int, int], size: tuple[int, int]
) -> bytes:
    mask = Image.fromarray(in_pixels(patches, np.asarray(photo)))
    inside = np.asarray(mask.resize(size, Image.Resampling.NEAREST, box))
    picture = np.array(photo.resize(size, Image.Resampling.BICUBIC, box))
    if inside.any():  # a line alone would not tell which of its sides is meant
        picture[~inside] //= 2
        for width, colour in ((3, (0, 0, 0)), (2, (255, 225, 60))):
            picture[ndimage.binary_dilation(inside, iterations=width) & ~inside] = colour
    Image.fromarray(picture).save(data := io.BytesIO(), "JPEG", quality=82)
    return data.getvalue()
