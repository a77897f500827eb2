"""A user's own preprocessing. It is run as it is, and test patterns show what it does.

So no library's transforms need code of their own: a rectangle shows which part of a photo the
model sees, and a black and a white image show the normalization.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from tokencx.notebook.keywords import Resample
from tokencx_core.catalog import Crop, ModelSpec, View
from tokencx_core.errors import InvalidOption, option
from tokencx_core.images import Photo, model_input
from tokencx_worker.engine.maps import correlation
from tokencx_worker.models.preprocessing import Preprocessing, Triple, triple

Levels = tuple[Triple, Triple]  # the mean and the std, for pixels from 0 to 1

_PATTERN_SIZE = 640, 480
_REPEATS = 10  # a flip with a probability of one half goes unseen once in 500 times
_CELLS = 16  # a side, at which a tensor is compared with the part of the photo that it should show
_LEAST_CORRELATION, _FLAT = 0.8, 4  # a photo whose cells vary by fewer levels proves nothing
_MOST_LEVELS_OFF = 3  # on average, between the transform and the settings that stand for it
_MOST_KNOWN = 8

_known: OrderedDict[tuple[int, str], "Transform"] = OrderedDict()


def transform_of(function: Callable[..., Any], channels: int) -> "Transform":
    """Return the `Transform` of a function, which is examined again only if its text changes."""
    key = id(function), f"{channels} {function!r}"
    if (found := _known.get(key)) is None:
        _known[key] = found = Transform(function, channels)
        if len(_known) > _MOST_KNOWN:
            _known.popitem(last=False)
    return found


class Transform:
    """Calls a transform of torchvision, timm or albumentations, or a processor of transformers.

    Args:
        function: From a PIL image to the model's input.
        channels: That the model takes. With 1, photos are made grey unless the function does it.
    """

    def __init__(self, function: Callable[..., Any], channels: int) -> None:
        self._mode = "RGB"
        self._ways: list[Callable[[Image.Image], Any]] = _ways_to_call(function)
        self.view = lru_cache(maxsize=4096)(self._measure_view)
        noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
        self._pattern = Image.fromarray(noise).resize(_PATTERN_SIZE, Image.Resampling.BICUBIC)
        if channels == 1:
            self._mode = "L"
            with suppress(InvalidOption):
                if len(self(self._pattern, keep_mode=True)) == 1:
                    self._mode = "RGB"
        self.example = self(self._pattern)
        if not all(torch.equal(self(self._pattern), self.example) for _ in range(_REPEATS)):
            raise InvalidOption(
                f"{option('transform')} is random; give that of validation, with no augmentation."
            )
        self._is_checked = False

    def __call__(self, image: Image.Image, *, keep_mode: bool = False) -> Tensor:
        """Return the model's input, [channels, height, width]."""
        if not (keep_mode or image.mode == self._mode or image.mode[0] in "IF"):
            image = image.convert(self._mode)
        causes = []
        for way in self._ways:
            try:
                found = way(image)
            except Exception as error:  # it is the user's own code
                causes.append(f"fails ({type(error).__name__}: {str(error)[:200]})")
                continue
            if isinstance(found, Mapping):
                found = found.get("pixel_values", found.get("image"))
            if isinstance(found, np.ndarray):
                found = torch.from_numpy(found.copy())
            if isinstance(found, Tensor) and found.is_floating_point():
                tensor = found.detach().as_subclass(Tensor).float().cpu()
                tensor = tensor[0] if tensor.ndim == 4 and len(tensor) == 1 else tensor
                if tensor.ndim == 3 and len(tensor) in (1, 3):
                    self._ways = [way]
                    return tensor
            causes.append(f"returns a {type(found).__name__} {getattr(found, 'shape', '')}".strip())
        raise InvalidOption(
            f"{option('transform')} {causes[0]}; it must turn a PIL image into a float tensor of "
            "[channels, height, width], with one or three channels."
        )

    @cached_property
    def levels(self) -> Levels | None:
        """The normalization, or None if it depends on the photo."""
        try:
            flat = [self(Image.new("RGB", _PATTERN_SIZE, (level,) * 3)) for level in (0, 255)]
        except InvalidOption:
            return None
        black, white = (each[:, each.shape[1] // 2, each.shape[2] // 2].double() for each in flat)
        if not (white > black).all():
            return None
        std = 1 / (white - black)
        mean, spread = (triple(each.round(decimals=6).tolist()) for each in (-black * std, std))
        return mean, spread

    @property
    def has_one_size(self) -> bool:
        """Whether photos of any proportions give inputs of the same size."""
        return self(self._pattern.resize((360, 600))).shape == self.example.shape

    def place(self, photo: Image.Image, tensor: Tensor) -> View:
        """Return the photo's `view`, or raise if its tensor shows something else than that."""
        view = self.view(*photo.size)
        if not self._is_checked:  # the photo itself may be symmetric, and would hide a flip
            pattern = self._pattern.resize(photo.size)
            self._check(view, pattern, self(pattern))
            self._is_checked = True
        self._check(view, photo, tensor)
        return view

    def _check(self, view: View, photo: Image.Image, tensor: Tensor) -> None:
        _, rows, columns = tensor.shape
        box = clipped(view, *photo.size)
        across, down = columns / (view.x1 - view.x0), rows / (view.y1 - view.y0)
        left, right = (round((x - view.x0) * across) for x in (box.x0, box.x1))
        top, bottom = (round((y - view.y0) * down) for y in (box.y0, box.y1))
        seen = adaptive_avg_pool2d(tensor[:, top:bottom, left:right], _CELLS).mean(dim=0)
        cells = np.asarray(photo.resize((_CELLS, _CELLS), Image.Resampling.BOX, box), np.float32)
        # A transform may weigh the colours alike, or make them grey as the eye does.
        greys = torch.tensor(cells).view(-1, 3) @ torch.tensor([[1 / 3] * 3, [0.3, 0.59, 0.11]]).T
        alike = correlation(seen.flatten()[None], greys.T).abs().max()
        if greys.std(dim=0).min() > _FLAT and not alike >= _LEAST_CORRELATION:
            raise _unplaced()

    def as_settings(self) -> Preprocessing | None:
        """Return the resize, center crop and normalization that do the same, if any do."""
        if self.levels is None or not self.has_one_size:
            return None
        size, (width, height) = (self.example.shape[1], self.example.shape[2]), _PATTERN_SIZE
        x0, y0, x1, y1 = self.view(width, height)
        tall, wide = size[0] * height / (y1 - y0), size[1] * width / (x1 - x0)
        crops: list[Crop | None] = [None]
        for rounded in (math.floor, math.ceil):
            crops.append(Crop(resize=(rounded(tall), rounded(wide)), keep_proportions=False))
            by_height = rounded(tall), round(rounded(tall) * size[1] / size[0])
            crops.append(Crop(resize=by_height, keep_proportions=True))
        noise = np.random.default_rng(1).integers(0, 256, (60, 80, 3), np.uint8)
        detailed = Image.fromarray(noise).resize(_PATTERN_SIZE, Image.Resampling.NEAREST)

        def levels_off(settings: Preprocessing, photo: Image.Image) -> float:
            own = pixels_of(self(photo), (settings.mean, settings.std))
            ours = Image.fromarray(settings_input(Photo(photo, *photo.size), settings))
            ours = ours.convert("L").convert("RGB") if len(self.example) == 1 else ours
            return float(np.abs(own.numpy() - np.asarray(ours)).mean())

        tried = [
            Preprocessing(size, *self.levels, crop, resample)
            for crop in crops
            for resample in get_args(Resample)
        ]
        best = min(tried, key=lambda settings: levels_off(settings, detailed))
        photos = self._pattern, self._pattern.resize((360, 600))
        return best if all(levels_off(best, each) <= _MOST_LEVELS_OFF for each in photos) else None

    def _measure_view(self, width: int, height: int) -> View:
        """Return the box of a photo that the input covers. Padding makes it exceed the photo."""
        size, shorter = (width, height), min(width, height)
        if view := self._view_by_square(size, width / 2, height / 2, shorter / 2):
            return view
        # A small crop, or one off the center, is searched for with small squares.
        for part, across, down in product((0.1, 0.02), *[(0.5, 0.3, 0.7, 0.1, 0.9)] * 2):
            if rough := self._view_by_square(size, width * across, height * down, shorter * part):
                x0, y0, x1, y1 = clipped(rough, *size)
                side = min(x1 - x0, y1 - y0) / 2
                return self._view_by_square(size, (x0 + x1) / 2, (y0 + y1) / 2, side) or rough
        raise _unplaced()

    def _view_by_square(
        self, size: tuple[int, int], x: float, y: float, side: float
    ) -> View | None:
        """Measure the view by where a square lands. None if the input does not show all of it."""
        side, outputs = max(round(side), 1), []
        left, top = round(x - side / 2), round(y - side / 2)
        for inside, outside in ((192, 64), (64, 192)):
            pattern = Image.new("RGB", size, (outside,) * 3)
            pattern.paste((inside,) * 3, (left, top, left + side, top + side))
            outputs.append(self(pattern).mean(dim=0))
        difference = (outputs[0] - outputs[1]).numpy()
        for signed in (difference, -difference):  # the transform may invert the photo
            rows, columns = np.nonzero(signed > abs(signed).max() / 2)
            if len(rows):
                row, column = round(rows.mean()), round(columns.mean())
                across = _extent(signed[row], column, left, side, size[0])
                down = _extent(signed[:, column], row, top, side, size[1])
                if across and down:
                    return View(across[0], down[0], across[1], down[1])
        return None


def _extent(
    profile: np.ndarray[Any, Any], middle: int, start: int, side: int, length: int
) -> tuple[float, float] | None:
    """From a line across the square, return where the line's two ends lie in the photo."""
    outside = np.flatnonzero(profile < profile.min() / 2)
    before, after = outside[outside < middle], outside[outside > middle]
    if profile[middle] <= 0 or profile.min() >= 0 or not (len(before) and len(after)):
        return None
    # The area under a blurred step gives its place to a fraction of a pixel.
    first, last = max(before[-1] - 1, 0), min(after[0] + 1, len(profile) - 1)
    inside = (profile - profile[[first, last]].mean()) / (
        profile[middle] - profile[[first, last]].mean()
    )
    left, right = middle - inside[first:middle].sum(), middle + inside[middle : last + 1].sum()
    scale = side / float(right - left)
    ends = start - float(left) * scale, start + (len(profile) - float(left)) * scale
    low, high = (
        edge if abs(end - edge) < scale / 2 else end
        for end, edge in zip(ends, (0, length), strict=True)
    )
    return low, high


def _ways_to_call(function: Any) -> list[Callable[[Image.Image], Any]]:
    processor = getattr(function, "image_processor", function)
    if hasattr(processor, "preprocess") and hasattr(processor, "to_dict"):
        return [lambda image: processor(images=image, return_tensors="pt")]
    if type(function).__module__.startswith("albumentations"):
        return [lambda image: function(image=np.array(image))]
    # torchvision's transforms may be written for the tensors of `decode_image`.
    return [function, lambda image: function(torch.tensor(np.atleast_3d(image)).permute(2, 0, 1))]


def _unplaced() -> InvalidOption:
    return InvalidOption(
        f"{option('transform')} flips, turns or warps the photo, or crops it by its content, so "
        "maps cannot be placed on the photo. Pass the transformed tensor as the image instead."
    )


def clipped(view: View, width: int, height: int) -> View:
    """Return the part of a view that lies on the photo."""
    return View(max(view.x0, 0), max(view.y0, 0), min(view.x1, width), min(view.y1, height))


def pixels_of(tensor: Tensor, levels: Levels) -> Tensor:
    """Undo a normalization: [channels, height, width] -> [height, width, 3], from 0 to 255."""
    mean, std = torch.tensor(levels, dtype=torch.float32)
    pixels: Tensor = (tensor.permute(1, 2, 0) * std + mean) * 255
    return pixels


def spec_of(settings: Preprocessing) -> ModelSpec:
    """Return a description that holds only these settings, for `model_input` and `view`."""
    (height, width), crop, resample = settings.size, settings.crop, settings.resample
    fields: dict[str, Any] = {"input_width": width, "crop": crop, "resample": resample}
    return ModelSpec.model_construct(input_size=height, **fields)


def settings_input(photo: Photo, settings: Preprocessing) -> np.ndarray[Any, Any]:
    """Return the uint8 pixels that these settings cut from a photo."""
    return model_input(photo, spec_of(settings))
