"""The server's answer, with its maps as numpy arrays."""

import io
from functools import partial
from pathlib import Path
from typing import Annotated, Unpack

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from pydantic import Field, PlainSerializer, PlainValidator, PrivateAttr

from tokencx.client.calls import RegionArguments
from tokencx.client.inputs import ImageInput, file_bytes
from tokencx_core.errors import MissingImage
from tokencx_core.regions import Region, find_regions
from tokencx_core.schemas import answer as schemas
from tokencx_core.schemas.options import RegionOptions
from tokencx_core.tasks import Floats

Map = Annotated[
    Floats,
    PlainValidator(partial(np.asarray, dtype=np.float32)),
    PlainSerializer(lambda values: values.astype(np.float64).round(6).tolist()),
    Field(repr=False),
]


class Concept(schemas.Concept):
    heatmap: Map  # type: ignore[assignment]


class Explanation(schemas.Explanation):
    saliency: Map  # type: ignore[assignment]
    concepts: list[Concept]  # type: ignore[assignment]


class SavedConcept(schemas.SavedConcept):
    heatmap: Map  # type: ignore[assignment]


class Answer(schemas.ExplainAnswer):
    """As the last value of a notebook's cell, it shows its picture."""

    explanations: list[Explanation]  # type: ignore[assignment]
    saved_concepts: list[SavedConcept] = Field([])  # type: ignore[assignment]
    _photo: Path | bytes | None = PrivateAttr(None)
    _crops: dict[tuple[int, int], list[bytes]] = PrivateAttr({})  # by class and concept

    def regions(self, **options: Unpack[RegionArguments]) -> list[Region]:
        """Masks, polygons and boxes. They are computed here, with no request.

        They follow the object's outline if the photo was explained with `refine`.
        """
        return find_regions(self, RegionOptions.parse(options))

    def on_photo(self, values: ArrayLike, size: tuple[int, int] | None = None) -> Floats:
        """Any of its maps, pixel for pixel on the upright photo: [height, width].

        It is zero where the model did not look. `size` is the width and height of a resized copy.
        """
        from tokencx_core.exports import pictures

        return pictures.on_photo(values, self, size or (self.image.width, self.image.height))

    def picture(
        self, max_concepts: int | None = None, *, photo: ImageInput | None = None
    ) -> Image.Image:
        """The sheet of the photo, its saliency and its concepts. It is drawn here too.

        An answer that was loaded from JSON needs its `photo`, or a resized copy of it.
        """
        options = RegionOptions.parse({"max_concepts": max_concepts})
        if (photo := self._photo if photo is None else photo) is None:
            raise MissingImage("This answer does not hold its photo; call picture(photo=...).")
        return Image.open(io.BytesIO(self._sheet(photo, options.max_concepts)))

    def _repr_png_(self) -> bytes | None:
        return None if self._photo is None else self._sheet(self._photo, None)

    def _sheet(self, photo: ImageInput, max_concepts: int | None) -> bytes:
        from tokencx_core.exports import sheet

        return sheet.render_file(self, file_bytes(photo), max_concepts, self._crops)
