"""The server's answer, with its maps as numpy arrays."""

import io
import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from pydantic import Field, PlainSerializer, PlainValidator, PrivateAttr

from tokencx.client.calls import RegionArguments
from tokencx.client.inputs import ImageInput, file_bytes
from tokencx.signatures import taking
from tokencx_core.errors import MissingImage
from tokencx_core.regions import Region, find_regions
from tokencx_core.regions.choosing import check_classes
from tokencx_core.regions.finding import lacks_outline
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
    """The explanation of one photo. It has the JSON answer's fields, with maps as float32 arrays.

    As the last value of a notebook's cell, it shows its picture.
    """

    explanations: list[Explanation]  # type: ignore[assignment]
    saved_concepts: list[SavedConcept] = Field([])  # type: ignore[assignment]
    _photo: Path | bytes | Image.Image | None = PrivateAttr(None)
    _crops: dict[tuple[int, int], list[bytes]] = PrivateAttr({})  # by class and concept
    _refine: str | None = PrivateAttr(None)  # the option that it was explained with
    # Explains these classes of the same photo with refine="edges". None: it no longer can.
    _explain_again: "Callable[[list[int]], Answer | None] | None" = PrivateAttr(None)
    _outlined: "Answer | None" = PrivateAttr(None)

    @taking(RegionOptions, "shape")
    def regions(self, **options: Unpack[RegionArguments]) -> list[Region]:
        """Return the masks, polygons and boxes that the labeling formats would hold.

        They follow the object's outline. If the photo was explained without `refine`, the first
        call explains it once more to get that outline. Where it cannot, as for an answer loaded
        from JSON, it warns and enlarges the map.

        Args:
            regions: "object" for a region per object, or "concepts" for one per concept.
            classes: The classes to draw, by index, synset or label. By default these are all the
                explained ones, except those such as "good" that say that nothing is there.
            min_probability: A less likely class gets no regions. The default is 0 for the top
                prediction and 0.05 for other classes, or 0.5 with a sigmoid.
            threshold: The least value of the outline or map inside a region.
            min_area: Pieces under this fraction of the model's view are dropped.
            max_concepts: Draw only this many concepts, the strongest.
            refine: "none" only enlarges the map, with no further request.
        """
        parsed = RegionOptions.parse(options)
        check_classes(parsed.classes, self)
        wanted = parsed.refine or self._refine or "edges"
        lacking = [e for e in self.explanations if not e.outline and lacks_outline(e, wanted)]
        if lacking and wanted == "edges" and self._refine != "edges":
            self._outlined = self._outlined or self._with_outlines()
            if self._outlined:
                return find_regions(self._outlined, parsed)
            if parsed.refine is None:
                warnings.warn(
                    "This answer has no outlines and cannot get them now, so these regions are "
                    "rougher than an export's. Explain the photo with refine='edges', or accept "
                    "them with regions(refine='none').",
                    stacklevel=2,
                )
        return find_regions(self, parsed)

    def _with_outlines(self) -> "Answer | None":
        """Return a copy with outlines, unless the photo or the model has changed since."""
        class_ids = [found.class_id for found in self.explanations]
        if not (again := self._explain_again and self._explain_again(class_ids)):
            return None
        pairs = list(zip(self.explanations, again.explanations, strict=True))
        # The tolerance covers the rounding of fast precision, which depends on the batch.
        if again.image != self.image or not all(
            math.isclose(old.logit or 0, new.logit or 0, rel_tol=0.03, abs_tol=0.05)
            for old, new in pairs
        ):
            return None
        outlined = [old.model_copy(update={"outline": new.outline}) for old, new in pairs]
        return self.model_copy(update={"explanations": outlined})

    def __getstate__(self) -> dict[Any, Any]:
        """A pickled answer holds no connection and no model."""
        state = super().__getstate__()
        kept = state["__pydantic_private__"] | {"_explain_again": None}
        return state | {"__pydantic_private__": kept}

    def on_photo(self, values: ArrayLike, size: tuple[int, int] | None = None) -> Floats:
        """Return a map with one value for each pixel of the upright photo: [height, width].

        It is zero outside `view`, where the model did not look.

        Args:
            values: One of this answer's maps, such as a `saliency` or a concept's `heatmap`.
            size: The width and height of a resized copy of the photo to fit the map to.
        """
        from tokencx_core.exports import pictures

        return pictures.on_photo(values, self, size or (self.image.width, self.image.height))

    def picture(
        self, max_concepts: int | None = None, *, photo: ImageInput | None = None
    ) -> Image.Image:
        """Draw the photo with its saliency map and its concepts. This needs no server.

        Args:
            max_concepts: Draw only this many concepts, the strongest.
            photo: The photo, or a resized copy of it. An answer loaded from JSON needs this.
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
