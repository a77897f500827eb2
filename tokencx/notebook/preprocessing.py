"""From an image in any form to the model's input. Nothing about it is guessed silently."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tokencx.notebook.inputs import float_tensor, photo_of, white_of
from tokencx.notebook.keywords import ModelKeywords
from tokencx.notebook.transforms import (
    Levels,
    Transform,
    pixels_of,
    settings_input,
    spec_of,
    transform_of,
)
from tokencx_core.catalog import IMAGENET, View
from tokencx_core.errors import InvalidOption, NotAnImage, option
from tokencx_core.images import Photo
from tokencx_worker.models.in_memory.own_preprocessing import OwnPreprocessing
from tokencx_worker.models.preprocessing import Preprocessing, centre_crop, triple
from tokencx_worker.passes.reading import Input, PhotoReader

_SETTINGS = "input_size", "mean", "std", "crop", "resample"
_PLAIN: dict[int, Levels] = {white: (triple(0), triple(1, white)) for white in (1, 255)}
_USUAL = _PLAIN[1], (triple(0.5), triple(0.5)), (IMAGENET["mean"], IMAGENET["std"]), _PLAIN[255]


@dataclass(frozen=True)
class Prepared:
    """An image that is ready for the model.

    Attributes:
        input: uint8 pixels that are still to be normalized, or the model's own float input.
        photo: What the maps are drawn on.
        view: The box of the photo that the input covers. Padding makes it exceed the photo.
        channels: That the module takes. `input` always has three.
        levels: The normalization. Where none is known, it only serves to draw the tensor.
        is_from_photo: False for a tensor that the user had preprocessed.
    """

    input: Input
    photo: Photo
    view: View
    channels: int
    levels: Levels
    is_from_photo: bool = True

    @property
    def tensor(self) -> Tensor:
        """The input as the module gets it: [channels, height, width]."""
        tensor = torch.from_numpy(self.input)
        if not tensor.is_floating_point():
            mean, std = torch.tensor(self.levels, dtype=torch.float32)
            tensor = ((tensor / 255 - mean) / std).permute(2, 0, 1)
        return tensor[: self.channels]


class Preprocessor:
    """Follows the user's transform, or else the keywords, or else the model's own config.

    Args:
        own: What the model's config says.
        keywords: What the user says.
        channels: Of the model's input.
    """

    def __init__(self, own: OwnPreprocessing, keywords: ModelKeywords, channels: int) -> None:
        given = [name for name in _SETTINGS if getattr(keywords, name) is not None]
        if keywords.transform and given:
            raise InvalidOption(f"Give either {option('transform')} or {option(given[0])}.")
        self._keywords, self._channels = keywords, channels
        function = keywords.transform or (None if given else own.transform)
        self.transform: Transform | None = transform_of(function, channels) if function else None
        self.settings = None if function else _settings(own.settings, keywords)
        self.levels = self.transform.levels if self.transform else None
        if self.settings:
            self.levels = self.settings.mean, self.settings.std
        elif keywords.mean and keywords.std:
            self.levels = keywords.mean, keywords.std
        # What had to be assumed about photos. It does not concern tensors.
        self.doubt = None if keywords.transform or given else own.doubt
        if self.settings and given and keywords.crop is None and (own.doubt or not own.settings):
            self.doubt = (
                None
                if self.settings.crop
                else (
                    "The model is given the whole photo. If it was trained on crops, "
                    f"give {option('crop')}."
                )
            )

    def are_inputs(self, whites: Iterable[int | None]) -> bool:
        """Whether float tensors are the model's inputs, rather than photos. Raise if both may be.

        Args:
            whites: The result of `white_of` for each tensor of one batch or dataset.
        """
        if self._keywords.preprocessed is not None:
            return self._keywords.preprocessed
        found = set(whites)
        if not found or None in found or self.levels is None:
            return True
        white = max(each or 1 for each in found)
        if np.allclose(self.levels, _PLAIN[white], atol=1e-5):
            return True
        raise InvalidOption(
            f"The tensor's values run from 0 to {white}, so it may be the model's input or a photo "
            f"that is not yet normalized with the mean {self.levels[0]} and the std "
            f"{self.levels[1]}. Give {option('preprocessed', True)} to pass it on unchanged, or "
            f"{option('preprocessed', False)} to have it resized and normalized."
        )

    def tensor_of(self, image: Any) -> Tensor | None:
        """Return the image as a float tensor, or None if it is a photo in another form."""
        return float_tensor(image, is_input=self._keywords.preprocessed)

    def prepare_all(self, images: Sequence[Any]) -> list[Prepared]:
        """Prepare the images of one call, whose float tensors are all read in the same way."""
        tensors = [*map(self.tensor_of, images)]
        floats = [each for each in tensors if each is not None]
        if not (floats and self.are_inputs(map(white_of, floats))):
            return [*map(self.from_photo, images)]
        levels = self.levels or levels_to_draw(floats)
        return [
            self.from_photo(image) if tensor is None else from_input(tensor, levels)
            for image, tensor in zip(images, tensors, strict=True)
        ]

    def photo(self, image: Any, at_least: int | None) -> Photo:
        """Return an image that is not the model's input as a photo."""
        if (tensor := self.tensor_of(image)) is not None:
            if (white := white_of(tensor)) is None:
                raise NotAnImage(
                    f"A tensor with values from {tensor.min():.3g} to {tensor.max():.3g} is no "
                    f"photo from 0 to 1; leave out {option('preprocessed', False)}."
                )
            image = (tensor / white).clamp(0, 1).permute(1, 2, 0).numpy()
        return photo_of(image, PhotoReader.max_pixels, at_least, self._keywords.bit_depth)

    def from_photo(self, image: Any) -> Prepared:
        """Resize, crop and normalize a photo."""
        if self.settings:
            spec = spec_of(self.settings)
            photo = self.photo(image, spec.photo_side)
            pixels, view = (
                settings_input(photo, self.settings),
                spec.view(photo.width, photo.height),
            )
            return Prepared(
                pixels, photo, view, self._channels, (self.settings.mean, self.settings.std)
            )
        photo = self.photo(image, None)
        if self.transform is None:
            raise self.unknown()
        is_deep = isinstance(image, Image.Image) and image.mode[0] in "IF"  # it keeps its depth
        tensor = self.transform(image if is_deep else photo.image)
        view = self.transform.place(photo.image, tensor)
        levels = self.levels or levels_to_draw([tensor])
        return Prepared(_in_rgb(tensor), photo, view, len(tensor), levels)

    def storable(self) -> Preprocessing:
        """Return the settings that a stored model gets, or raise if none do the same."""
        if settings := self.transform.as_settings() if self.transform else self.settings:
            return settings
        if self.transform is None:
            raise self.unknown()
        raise InvalidOption(
            f"A stored model can resize, crop the center and normalize, and {option('transform')} "
            "does something else. Move that step into the module's forward, or apply it to the "
            f"photos beforehand and give {', '.join(map(option, _SETTINGS[:4]))}."
        )

    def unknown(self) -> InvalidOption:
        """Return the error for a model whose preprocessing nothing gives."""
        missing = [name for name in _SETTINGS[:4] if getattr(self._keywords, name) is None]
        return InvalidOption(
            "The model does not say how its photos were preprocessed. Give the "
            f"{option('transform')} of its validation, or {', '.join(map(option, missing))}. "
            "A tensor that you have preprocessed needs neither."
        )


def _settings(own: Preprocessing | None, keywords: ModelKeywords) -> Preprocessing | None:
    if own is None:
        if not (keywords.input_size and keywords.mean and keywords.std):
            return None
        own = Preprocessing(keywords.input_size, resample="bilinear")
    own = own.at(keywords.input_size or own.size)
    if keywords.crop is not None:
        own = replace(own, crop=centre_crop(own.size, keywords.crop) if keywords.crop else None)
    mean, std = keywords.mean or own.mean, keywords.std or own.std
    return replace(own, mean=mean, std=std, resample=keywords.resample or own.resample)


def from_input(tensor: Tensor, levels: Levels) -> Prepared:
    """Wrap a tensor that reaches the model unchanged. Its maps are drawn on the tensor itself."""
    image = Image.fromarray(rounded_pixels(tensor, levels))
    view = View(0, 0, *image.size)
    return Prepared(_in_rgb(tensor), Photo(image, *image.size), view, len(tensor), levels, False)


def rounded_pixels(tensor: Tensor, levels: Levels) -> Input:
    """Undo the normalization, and return uint8 [height, width, 3]."""
    return pixels_of(tensor, levels).round_().clamp_(0, 255).byte().contiguous().numpy()


def is_on_levels(tensor: Tensor, levels: Levels) -> bool:
    """Whether the tensor is exactly an 8-bit image under this normalization."""
    pixels = pixels_of(tensor, levels)
    return bool((pixels - pixels.round().clamp(0, 255)).abs().max() < 0.01)


def levels_to_draw(tensors: Sequence[Tensor]) -> Levels:
    """Return a normalization under which these inputs look like photos. The model never sees it."""
    fitting = [
        levels
        for levels in _USUAL
        if all(abs(pixels_of(each, levels) - 127.5).max() < 133 for each in tensors[:8])
    ]
    if fitting:
        return next((each for each in fitting if is_on_levels(tensors[0], each)), fitting[0])
    low, high = min(float(t.min()) for t in tensors), max(float(t.max()) for t in tensors)
    return triple(-low / (high - low or 1)), triple(1 / (high - low or 1))


def _in_rgb(tensor: Tensor) -> Input:
    return tensor.expand(3, -1, -1).contiguous().numpy()
